/* Asks the CPU what it runs. This file is compiled for the baseline instruction set. */
#include "internal.h"

const hq_isa hq_portable = {"portable", &hq_portable_products, &hq_portable_vectors};

/* Each `find_vector_isas` lists those that this CPU runs, best first, and returns how many. */
#if defined(HQ_X86)
#if defined(_MSC_VER) && !defined(__clang__)
#include <intrin.h>
#define CPUID(leaf, part, r) __cpuidex((int *)r, leaf, part)
#define XGETBV(state) (state = (unsigned)_xgetbv(0))
#else
#include <cpuid.h>
#define CPUID(leaf, part, r) __cpuid_count(leaf, part, r[0], r[1], r[2], r[3])
#define XGETBV(state) __asm__ volatile("xgetbv" : "=a"(state) : "c"(0) : "edx")
#endif

static int has_all(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

static int find_vector_isas(const hq_isa **found) {
    const unsigned fma_osxsave_avx_f16c = 1u << 12 | 1u << 27 | 1u << 28 | 1u << 29, has_avx2 = 1u << 5, ymm_saved = 6;
    unsigned r[4], state;
    int count = 0;
    CPUID(0, 0, r);
    if (r[0] < 7) return 0;
    CPUID(1, 0, r);
    if (!has_all(r[2], fma_osxsave_avx_f16c)) return 0;
    XGETBV(state);
    CPUID(7, 0, r);
    if (!has_all(state, ymm_saved) || !has_all(r[1], has_avx2)) return 0;
#ifdef HQ_AVX512
    static const hq_isa avx512_vnni = {"avx512-vnni", &hq_avx512_vnni_products, &hq_avx512_vectors};
    static const hq_isa avx512 = {"avx512", &hq_avx2_products, &hq_avx512_vectors};
    const unsigned f_bw_vl = 1u << 16 | 1u << 30 | 1u << 31, has_vnni = 1u << 11, zmm_saved = 0xe6;
    if (has_all(state, zmm_saved) && has_all(r[1], f_bw_vl)) found[count++] = has_all(r[2], has_vnni) ? &avx512_vnni : &avx512;
#endif
#ifdef HQ_AVX_VNNI
    static const hq_isa avx_vnni = {"avx-vnni", &hq_avx_vnni_products, &hq_avx2_vectors};
    const unsigned has_second_part = r[0] >= 1, has_avx_vnni = 1u << 4;
    CPUID(7, 1, r);
    if (has_second_part && has_all(r[0], has_avx_vnni)) found[count++] = &avx_vnni;
#endif
    static const hq_isa avx2 = {"avx2", &hq_avx2_products, &hq_avx2_vectors};
    found[count++] = &avx2;
    return count;
}

#elif defined(HQ_ARM) && (defined(__linux__) || defined(__APPLE__))
#ifdef __linux__
#include <sys/auxv.h>

HQ_INLINE int has_dot_product(void) { return getauxval(AT_HWCAP) >> 20 & 1; }
HQ_INLINE int has_i8mm(void) { return getauxval(AT_HWCAP2) >> 13 & 1; }
#else
#include <sys/sysctl.h>

HQ_INLINE int has_dot_product(void) { return 1; } /* as every Apple silicon Mac does */
HQ_INLINE int has_i8mm(void) {
    int value = 0;
    size_t size = sizeof value;
    return !sysctlbyname("hw.optional.arm.FEAT_I8MM", &value, &size, NULL, 0) && value;
}
#endif

static int find_vector_isas(const hq_isa **found) {
    int count = 0;
    if (!has_dot_product()) return 0;
#ifdef HQ_I8MM
    static const hq_isa i8mm = {"i8mm", &hq_i8mm_products, &hq_neon_vectors};
    if (has_i8mm()) found[count++] = &i8mm;
#endif
    static const hq_isa neon = {"neon", &hq_neon_products, &hq_neon_vectors};
    found[count++] = &neon;
    return count;
}

#else
static int find_vector_isas(const hq_isa **found) { return (void)found, 0; }
#endif

const hq_isa *hq_isa_at(int index) {
    const hq_isa *found[HQ_MOST_ISAS];
    int count = find_vector_isas(found);
    found[count++] = &hq_portable;
    return index >= 0 && index < count ? found[index] : NULL;
}

const char *hq_isa_name(const hq_isa *isa) { return isa->name; }
