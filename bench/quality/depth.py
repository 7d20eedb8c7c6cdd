"""The memory that calibration's layer-by-layer pass needs beyond the model. Linux only."""

import argparse
import re
from pathlib import Path

import torch
import transformers

from pyquant.torch.layerwise import quantize_in_turn
from pyquant.torch.swapping import linear_layers, weight_of


def megabytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1000


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("blocks", type=int)
    blocks = parser.parse_args().blocks
    sizes = {"hidden_size": 256, "intermediate_size": 768, "num_attention_heads": 4, "vocab_size": 256}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=blocks, **sizes))
    layers, before = linear_layers(model), megabytes("VmRSS")

    def keep_floats(name, change, hessian):
        return weight_of(layers[name]) + change

    quantize_in_turn(model, torch.randint(256, (2, 2, 512)), set(layers), keep_floats, lambda *_: None)
    print(f"{blocks} blocks: {megabytes('VmHWM') - before:.0f} MB beyond the model")


if __name__ == "__main__":
    main()
