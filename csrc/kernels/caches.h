// How one head's keys and values lie in a page: keys as [dimension][position], so that positions
// fill the lanes, then values as [position][dimension]. Heads are padded to whole blocks.
#pragma once

#include "quantize.h"

INLINE int padded(int head_size) {
    return (head_size + BLOCK_COLUMNS - 1) / BLOCK_COLUMNS * BLOCK_COLUMNS;
}

struct HalfCache {
    using Element = uint16_t;
    uint16_t *keys, *values;
    int size;

    static size_t head_bytes(int head_size) {
        return 2 * PAGE_TOKENS * padded(head_size) * sizeof(Element);
    }

    INLINE HalfCache(uint8_t *head, int head_size) : size(padded(head_size)) {
        keys = (uint16_t *)head;
        values = keys + PAGE_TOKENS * size;
    }
    INLINE Floats key(int dimension, int slot) const {
        return load_halves(keys + dimension * PAGE_TOKENS + slot);
    }
    INLINE Floats value(int slot, int dimension) const {
        return load_halves(values + slot * size + dimension);
    }

    INLINE void put_block(int slot, int first, const float *key, const float *value) {
        uint16_t halves[BLOCK_COLUMNS];
        for (int i = 0; i < BLOCK_COLUMNS; i += LANES) {
            store_halves(halves + i, load<Floats>(key + i));
            store_halves(values + slot * size + first + i, load<Floats>(value + i));
        }
        for (int i = 0; i < BLOCK_COLUMNS; i++) keys[(first + i) * PAGE_TOKENS + slot] = halves[i];
    }
};

// Q8_0's arithmetic: int8 codes, then a half-precision scale for each 32 dimensions of a position.
struct ByteCache {
    using Element = int8_t;
    int8_t *keys, *values;
    uint16_t *key_scales, *value_scales;  // both [block][position]
    int size;

    static size_t head_bytes(int head_size) {
        return 2 * PAGE_TOKENS * (padded(head_size) / BLOCK_COLUMNS) *
               (BLOCK_COLUMNS + sizeof(uint16_t));
    }

    INLINE ByteCache(uint8_t *head, int head_size) : size(padded(head_size)) {
        keys = (int8_t *)head;
        values = keys + PAGE_TOKENS * size;
        key_scales = (uint16_t *)(values + PAGE_TOKENS * size);
        value_scales = key_scales + PAGE_TOKENS * size / BLOCK_COLUMNS;
    }
    static INLINE int scale_index(unsigned dimension, int slot) {
        return dimension / BLOCK_COLUMNS * PAGE_TOKENS + slot;
    }

    INLINE Floats key(int dimension, int slot) const {
        Floats scales = load_halves(key_scales + scale_index(dimension, slot));
        return to_floats(load_bytes(keys + dimension * PAGE_TOKENS + slot)) * scales;
    }
    INLINE Floats value(int slot, int dimension) const {
        Floats scale = from_halves(splat(uint32_t(value_scales[scale_index(dimension, slot)])));
        return to_floats(load_bytes(values + slot * size + dimension)) * scale;
    }

    INLINE void put_block(int slot, int first, const float *key, const float *value) {
        int8_t codes[BLOCK_COLUMNS];
        key_scales[scale_index(first, slot)] = encode(key, codes);
        value_scales[scale_index(first, slot)] = encode(value, values + slot * size + first);
        for (int i = 0; i < BLOCK_COLUMNS; i++) keys[(first + i) * PAGE_TOKENS + slot] = codes[i];
    }
    static uint16_t encode(const float *block, int8_t *to) {
        Ints codes[BLOCK_VECTORS];
        uint16_t scale[LANES];
        store_halves(scale, splat(round_block(block, codes)));
        for (int v = 0; v < BLOCK_VECTORS; v++) store_bytes(to + v * LANES, codes[v]);
        return scale[0];
    }
};

// inputs: keys, values; sizes: heads, head size; state: this layer's part of the token's page
template <class Cache>
void write_kv(const RowCall *call) {
    int head_size = call->sizes[1], slot = call->position % PAGE_TOKENS;
    for (int head = 0; head < call->sizes[0]; head++) {
        Cache cache((uint8_t *)call->state + head * Cache::head_bytes(head_size), head_size);
        const float *key = call->inputs[0] + head * head_size,
                    *value = call->inputs[1] + head * head_size;
        int first = 0;
        for (; first + BLOCK_COLUMNS <= head_size; first += BLOCK_COLUMNS)
            cache.put_block(slot, first, key + first, value + first);
        if (first == head_size) continue;
        float last_key[BLOCK_COLUMNS] = {}, last_value[BLOCK_COLUMNS] = {};
        memcpy(last_key, key + first, (head_size - first) * sizeof(float));
        memcpy(last_value, value + first, (head_size - first) * sizeof(float));
        cache.put_block(slot, first, last_key, last_value);
    }
}
