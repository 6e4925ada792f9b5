#include "../kernels.h"

extern const Kernels avx512_kernels, avxvnni_kernels;

const Kernels *const *runnable_targets() {
    static const Kernels *targets[] = {&avx512_kernels, &avxvnni_kernels, nullptr};
    return targets;
}
