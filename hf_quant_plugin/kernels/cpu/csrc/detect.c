/* Asks the CPU what it runs. This file is compiled for the baseline instruction set. */
#include "internal.h"

#if defined(HQ_X86)
#if defined(_MSC_VER) && !defined(__clang__)
#include <intrin.h>
#define CPUID(leaf, r) __cpuidex(r, leaf, 0)
#define XGETBV(state) (state = (int)_xgetbv(0))
#else
#include <cpuid.h>
#define CPUID(leaf, r) __cpuid_count(leaf, 0, r[0], r[1], r[2], r[3])
#define XGETBV(state) __asm__ volatile("xgetbv" : "=a"(state) : "c"(0) : "edx")
#endif

static const hq_isa *vector_isa(void) {
    const int fma_osxsave_avx_f16c = 1 << 12 | 1 << 27 | 1 << 28 | 1 << 29, avx2 = 1 << 5, ymm_saved = 6;
    int r[4], state;
    CPUID(0, r);
    if (r[0] < 7) return NULL;
    CPUID(1, r);
    if ((r[2] & fma_osxsave_avx_f16c) != fma_osxsave_avx_f16c) return NULL;
    XGETBV(state);
    CPUID(7, r);
    return (state & ymm_saved) == ymm_saved && r[1] & avx2 ? &hq_avx2 : NULL;
}

#ifdef HQ_VNNI
static int has_avx512_vnni(void) {
    const unsigned f_bw_vl = 1u << 16 | 1u << 30 | 1u << 31, vnni = 1u << 11, zmm_saved = 0xe6;
    unsigned r[4], state;
    if (!vector_isa()) return 0;
    XGETBV(state);
    CPUID(7, r);
    return (state & zmm_saved) == zmm_saved && (r[1] & f_bw_vl) == f_bw_vl && r[2] & vnni;
}
#endif

#elif defined(HQ_ARM) && defined(__linux__)
#include <sys/auxv.h>

static const hq_isa *vector_isa(void) {
    const unsigned long asimddp = 1ul << 20;
    return getauxval(AT_HWCAP) & asimddp ? &hq_neon : NULL;
}

#elif defined(HQ_ARM) && defined(__APPLE__)
/* Every Apple silicon Mac has the dot product instructions. */
static const hq_isa *vector_isa(void) { return &hq_neon; }

#else
static const hq_isa *vector_isa(void) { return NULL; }
#endif

const hq_isa *hq_isa_at(int index) {
    const hq_isa *found[3];
    int count = 0;
#ifdef HQ_VNNI
    if (has_avx512_vnni()) found[count++] = &hq_avx512_vnni;
#endif
    if ((found[count] = vector_isa())) count++;
    found[count++] = &hq_portable;
    return index >= 0 && index < count ? found[index] : NULL;
}

const char *hq_isa_name(const hq_isa *isa) { return isa->name; }
