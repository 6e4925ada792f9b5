// Compiled once for each instruction set, with TARGET naming its header in simd/.
#include <math.h>
#include <string.h>

#include "kernels.h"

#define QUOTE(text) #text
#define NAME_OF(target) QUOTE(target)
#define HEADER_OF(target) QUOTE(simd/target.h)
#define PASTE(first, second) first##second
#define KERNELS_OF(target) PASTE(target, _kernels)

#include "simd/intrinsics.h"

// Internal linkage: a linker that merged these across targets would crash older CPUs.
namespace {
#include HEADER_OF(TARGET)

#include "formats/table.h"
#include "kernels/attention.h"
#include "kernels/limits.h"
#include "kernels/row_table.h"
#include "kernels/selection.h"
}  // namespace

extern const Kernels KERNELS_OF(TARGET) = {
    NAME_OF(TARGET), STRIP_ROWS,     multiply_scratch_bytes, WEIGHT_FORMATS,  CACHE_FORMATS,
    ROW_KERNELS,     summary_floats, merge_summary,          finish_summary,  all_finite,
    top_k,           read_streams,   multiply_bytes,         multiply_floats,
};
