// What one instruction set offers to the executor. Every kernel is single-threaded and trusts
// its arguments: shapes are checked when a plan is built.
#pragma once
#include <stddef.h>
#include <stdint.h>

enum {
    PAGE_TOKENS = 64,
    SPAN_TOKENS = 256,  // attention takes its softmax over spans of absolute positions
    MAX_QUERIES = 48,   // that share one pass over a span
    MAX_HEAD_SIZE = 1024,
    MAX_INPUTS = 5,
    ROPE_AXES = 4,       // such as time, height and width
    BLOCK_COLUMNS = 32,  // of weights and activations that are multiplied as integers
};

// One token's share of an operation.
struct RowCall {
    float *out;
    const float *inputs[MAX_INPUTS];
    void *state;  // a cache page, or a sequence's recurrent state
    int width;    // of `out`
    int position;  // in the sequence, and so in its KV cache
    const int *rope_positions;  // one for each axis
    bool precise;  // whether this token takes the second term of `quantize_twice`
    int part, parts;
    int sizes[4];
    float factors[2];
};
typedef void (*RowKernel)(const RowCall *call);

struct NamedKernel {
    const char *name;
    RowKernel run;
};

// outputs[t][row] = the dot product of that row of `weights` and inputs[t]
struct Product {
    const uint8_t *weights;
    const uint16_t *grid;  // the format's codebook, if it has one
    size_t row_bytes;
    int rows, columns, tokens;
    const void **inputs;
    float **outputs;
    bool slow_prefetch;  // one token should wait longer between prefetches
};

struct WeightFormat {
    const char *name;
    int block_values, block_bytes;
    const char *input_quantizer;  // a row kernel's name; empty if activations stay floats
    int input_bytes;              // for each block
    // Computes one strip of rows, and prefetches a strip's worth of bytes from `upcoming`.
    void (*multiply)(const Product *product, int strip, const uint8_t *upcoming, void *scratch);
    RowKernel decode_row;  // inputs: the row's bytes, the codebook
};

// Queries that share one key head.
struct Attention {
    const float *queries[MAX_QUERIES];
    int first_keys[MAX_QUERIES], end_keys[MAX_QUERIES];  // the positions that each query sees
    int query_count;
    int last_key;  // that any of them sees
    uint8_t *const *pages;
    size_t offset;  // of this head within each page
    int head_size;
    float scale, cap;
};

// A summary holds, for one query and some spans, the weighted values and their softmax terms.
struct CacheFormat {
    const char *name;
    size_t (*head_bytes)(int head_size);  // of one head in one page
    RowKernel write_kv;
    void (*summarize)(const Attention *attention, int span, float *summaries);
};

struct Kernels {
    const char *target;
    int strip_rows;
    size_t (*multiply_scratch_bytes)(int tokens);
    // Each of these three lists ends with a null name.
    const WeightFormat *weight_formats;
    const CacheFormat *cache_formats;
    const NamedKernel *row_kernels;
    int (*summary_floats)(int head_size);
    void (*merge_summary)(float *total, const float *next, int head_size);
    void (*finish_summary)(float *out, const float *total, int head_size);
    bool (*all_finite)(const float *values, size_t count);
    bool (*top_k)(const float *values, int count, int k, int32_t *indices);
    int32_t (*read_streams)(const uint8_t *data, size_t bytes, int streams);
    double (*multiply_bytes)(int rounds);
    double (*multiply_floats)(int rounds);
};

// The targets that this CPU can run, best first, then a null.
const Kernels *const *runnable_targets();
