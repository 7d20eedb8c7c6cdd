// One ISA's kernels that have no format.
#include "vector/unit.h"

#include "analysis/sums.h"
#include "attention/kernel.h"
#include "gptq/kernel.h"
#include "vector/convert.h"
#include "vector/peak.h"

void OVERLAY(common)(pq_kernels *table) {
    table->lanes = LANES;
    table->common.peak = peak;
    if (INT8_ONLY) return;
    table->common.widen = widen;
    table->common.narrow = narrow;
    table->common.sum_pair = sum_pair;
    table->common.gptq = gptq_round_group;
    table->common.attention = attention;
}
