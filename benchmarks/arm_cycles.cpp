// Multiplies one strip of rows, between two marks that arm_cycles.py finds in qemu's trace.
// Arguments: a format's name, the columns and the tokens. Prints the rows.
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "kernels.h"
#include "simd/intrinsics.h"

namespace {
#include TARGET_HEADER

#include "formats/table.h"

#define ROW(Stored) describe<Stored>(#Stored)
constexpr WeightFormat MEASURED[] = {ROW(Q4_0), ROW(Q8_0), ROW(Q4_K), ROW(Q6_K), ROW(F16)};

INLINE void mark() { __asm__ volatile("yield" : : : "memory"); }

void multiply_strip(const WeightFormat &format, int columns, int tokens) {
    int blocks = columns / format.block_values;
    Product product = {};
    product.rows = STRIP_ROWS;
    product.columns = columns;
    product.tokens = tokens;
    product.row_bytes = blocks * format.block_bytes;
    product.weights = (uint8_t *)calloc(STRIP_ROWS, product.row_bytes);
    product.inputs = (const void **)calloc(tokens, sizeof(void *));
    product.outputs = (float **)calloc(tokens, sizeof(float *));
    for (int t = 0; t < tokens; t++) {
        product.inputs[t] = calloc(blocks, format.input_bytes);
        product.outputs[t] = (float *)calloc(STRIP_ROWS, sizeof(float));
    }
    void *scratch = malloc(multiply_scratch_bytes(tokens));
    mark();
    format.multiply(&product, 0, product.weights, scratch);
    mark();
}
}  // namespace

int main(int, char **arguments) {
    for (const WeightFormat &format : MEASURED)
        if (strcmp(format.name, arguments[1]) == 0)
            multiply_strip(format, atoi(arguments[2]), atoi(arguments[3]));
    printf("%d\n", STRIP_ROWS);
}
