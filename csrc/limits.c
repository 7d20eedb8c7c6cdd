// What the kernels assume of a format. A row of formats.h that breaks a limit stops the build here.
#include "formats.h"

// _Static_assert cannot read a constant struct, but the optimiser can: it removes the call if all is well.
#if defined(__OPTIMIZE__) && defined(__has_attribute)
#if __has_attribute(error)
#define REQUIRE(name, condition)                                                                             \
    extern void name(void) __attribute__((error("a format breaks a limit: " #condition)));                   \
    const bool name##_holds = (condition);                                                                   \
    if (__builtin_constant_p(name##_holds) && !name##_holds) name()
#endif
#endif
#ifndef REQUIRE
#define REQUIRE(name, condition) (void)(condition)
#endif

INLINE bool is_power_of_two(int n) { return n > 0 && (n & (n - 1)) == 0; }
INLINE int plane_end(pq_plane plane, int count) { return plane.at + count * plane.bits / 8; }

INLINE void check_block(const pq_layout *f) {
    REQUIRE(block_size, is_power_of_two(f->size) && f->size <= MAX_BLOCK);
    REQUIRE(block_bytes, f->bytes <= MAX_BLOCK_BYTES);
    REQUIRE(group_size, is_power_of_two(f->group) && f->group >= SLICE / 2 && f->group <= f->size);
    // A panel holds whole 4-byte words, and bytes that are left over only if they are the scale.
    const int scale_bytes = has_e8m0_scale(f) ? 1 : 2;
    const bool scale_is_at_an_end = f->scales.at == 0 || f->scales.at + scale_bytes == f->bytes;
    REQUIRE(tail_is_the_scale, f->bytes % 4 == 0 || (f->bytes % 4 == scale_bytes && scale_is_at_an_end));
}

INLINE void check_planes(const pq_layout *f) {
    const int code_bits = bits_of(f->codes), subs = groups_of(f) * (1 + has_offset(f));
    REQUIRE(bytes_per_slice, f->bytes * SLICE <= 34 * f->size);
    REQUIRE(bits_per_code, code_bits <= 6 || f->codes.low.bits == 8);
    REQUIRE(codebook_size, !f->codebook || code_bits <= 4);
    REQUIRE(offset_or_zero_point, !has_offset(f) || negative_range(f) == 0);
    REQUIRE(sub_scales_for_groups, has_sub_scales(f) ? f->size == MAX_BLOCK : f->group == f->size);
    REQUIRE(sub_scales_in_order,
            f->scales.sub.high.run != 1 || (groups_of(f) == 8 && bits_of(f->scales.sub) == 6));
    REQUIRE(codes_in_block,
            plane_end(f->codes.low, f->size) <= f->bytes && plane_end(f->codes.high, f->size) <= f->bytes);
    REQUIRE(sub_scales_in_block, plane_end(f->scales.sub.low, subs) <= f->bytes &&
                                     plane_end(f->scales.sub.high, subs) <= f->bytes);
}

INLINE void check_grid(const pq_layout *f) {
    REQUIRE(same_block, f->size == GRID_BLOCK && f->bytes == f->grid->bytes && f->group == f->grid->group);
    REQUIRE(tries, 2 * f->grid->search.steps < MAX_TRIES && f->grid->rmse.tries <= MAX_RMSE_TRIES);
}

INLINE void check_quantizer(const pq_layout *f) {
    const pq_quantizer q = f->quantizer;
    const bool is_plain = q == QUANTIZER_FULL_RANGE || q == QUANTIZER_SYMMETRIC || q == QUANTIZER_MIN_MAX;
    const bool is_k =
        q == QUANTIZER_Q2_K || q == QUANTIZER_Q3_K || q == QUANTIZER_Q4_K || q == QUANTIZER_Q6_K;
    REQUIRE(plain_block_size, !is_plain || (f->size <= MAX_PLAIN_BLOCK && !has_sub_scales(f)));
    REQUIRE(search_with_min_size, q != QUANTIZER_MIN_MAX || (has_offset(f) && f->size <= SLICE));
    REQUIRE(k_quant_groups, !is_k || (has_sub_scales(f) && f->group <= SLICE));
    REQUIRE(sixteen_groups, (q != QUANTIZER_Q3_K && q != QUANTIZER_Q6_K) || groups_of(f) == 16);
    REQUIRE(iq4_groups, q != QUANTIZER_IQ4 || (f->codebook == iq4_codebook && f->group == SLICE));
    REQUIRE(e8m0_scale, (q == QUANTIZER_MXFP4) == has_e8m0_scale(f));
}

// Never called: compiling it is the check.
void pq_check_limits(void) {
#define CHECK_FORMAT(name) check_block(&pq_layouts[PQ_##name]), check_quantizer(&pq_layouts[PQ_##name]);
#define CHECK_PLANES(name) check_planes(&pq_layouts[PQ_##name]);
#define CHECK_GRID(name) check_grid(&pq_layouts[PQ_##name]);
    PQ_FORMATS(CHECK_FORMAT)
    PQ_GRID_FORMATS(CHECK_GRID)
    PQ_PLANE_FORMATS(CHECK_PLANES)
}
