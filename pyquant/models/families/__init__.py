"""One description for each family of models. docs/models.md says how to add one."""

from ..family import Family
from .bert import Bert
from .gemma import Gemma2, Gemma3
from .gemma4 import Gemma4, Gemma4Unified
from .gpt2 import GPT2
from .gpt_oss import GptOss
from .llama import Llama, Mistral, Mixtral
from .phi3 import Phi3
from .qwen import Qwen2, Qwen3, Qwen3Moe
from .qwen35 import Qwen35, Qwen35Moe

FAMILIES: list[type[Family]] = [
    *(Llama, Mistral, Mixtral),
    *(Qwen2, Qwen3, Qwen3Moe, Qwen35, Qwen35Moe),
    *(Gemma2, Gemma3, Gemma4, Gemma4Unified),
    *(Phi3, GptOss, GPT2, Bert),
]

# Multimodal models whose language model runs text as it would alone: the model_type that it has by default.
MULTIMODAL = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "gemma4_unified": "gemma4_unified_text",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
    "mistral3": "mistral",
    **dict.fromkeys(("llava", "llava_next", "idefics3", "smolvlm", "voxtral"), "llama"),
    **dict.fromkeys(("llava_onevision", "internvl", "qwen2_audio"), "qwen2"),
}
