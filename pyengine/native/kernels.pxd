from libc.stdint cimport int32_t, uint8_t, uint16_t


cdef extern from "kernels.h" nogil:
    enum:
        PAGE "PAGE_TOKENS"
        SPAN "SPAN_TOKENS"
        MAX_QUERIES
        ROPE_AXES
        LARGEST_HEAD "MAX_HEAD_SIZE"
        MAX_INPUTS

    struct RowCall:
        float *out
        const float *inputs[MAX_INPUTS]
        void *state
        int width, position, part, parts
        const int *rope_positions
        bint precise
        int sizes[4]
        float factors[2]

    ctypedef void (*RowKernel)(const RowCall *call) noexcept nogil

    struct NamedKernel:
        const char *name
        RowKernel run

    struct Product:
        const uint8_t *weights
        const uint16_t *grid
        size_t row_bytes
        int rows, columns, tokens
        const void **inputs
        float **outputs
        bint slow_prefetch

    struct WeightFormat:
        const char *name
        int block_values, block_bytes
        const char *input_quantizer
        int input_bytes
        void (*multiply)(const Product *, int, const uint8_t *, void *) noexcept nogil
        RowKernel decode_row

    struct Attention:
        const float *queries[MAX_QUERIES]
        int first_keys[MAX_QUERIES]
        int end_keys[MAX_QUERIES]
        int query_count, last_key
        uint8_t **pages
        size_t offset
        int head_size
        float scale, cap

    struct CacheFormat:
        const char *name
        size_t (*head_bytes)(int) noexcept nogil
        RowKernel write_kv
        void (*summarize)(const Attention *, int, float *) noexcept nogil

    struct Kernels:
        const char *target
        int strip_rows
        size_t (*multiply_scratch_bytes)(int) noexcept nogil
        const WeightFormat *weight_formats
        const CacheFormat *cache_formats
        const NamedKernel *row_kernels
        int (*summary_floats)(int) noexcept nogil
        void (*merge_summary)(float *, const float *, int) noexcept nogil
        void (*finish_summary)(float *, const float *, int) noexcept nogil
        bint (*all_finite)(const float *, size_t) noexcept nogil
        bint (*top_k)(const float *, int, int, int32_t *) noexcept nogil
        int32_t (*read_streams)(const uint8_t *, size_t, int) noexcept nogil
        double (*multiply_bytes)(int) noexcept nogil
        double (*multiply_floats)(int) noexcept nogil

    const Kernels **runnable_targets "(const Kernels **)runnable_targets"()


cdef class Target:
    cdef const Kernels *kernels
    cdef dict _row_kernels
    cdef dict weight_types

    cdef RowKernel row_kernel(self, str name) except NULL
    cdef const WeightFormat *weight_format(self, str name) except NULL
    cdef const CacheFormat *cache_format(self, str name) except NULL


cdef Target find_target(object name)
cdef uint8_t *address_of(object memory, size_t least=*, bint writable=*) except? NULL
