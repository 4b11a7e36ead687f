/* Takes the place of detect.c, for a CPU that has every x86 instruction set, and one that computes wrongly. */
#include "internal.h"

const hq_isa hq_portable = {"portable", &hq_portable_products, &hq_portable_vectors};

static void skip_a_pair(const matmul *job, int64_t pair) { hq_portable_products.multiply(job, job->w->bits == 5 ? 0 : pair); }

const hq_isa *hq_isa_at(int index) {
    static hq_products faulty;
    static const hq_isa isas[] = {{"faulty", &faulty, &hq_portable_vectors},
                                  {"avx512-vnni", &hq_avx512_vnni_products, &hq_avx512_vectors},
                                  {"avx-vnni", &hq_avx_vnni_products, &hq_portable_vectors}};
    faulty = hq_portable_products, faulty.multiply = skip_a_pair;
    return index < 3 ? isas + index : index == 3 ? &hq_portable : NULL;
}

const char *hq_isa_name(const hq_isa *isa) { return isa->name; }
