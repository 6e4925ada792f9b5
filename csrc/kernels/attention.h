// Attention over one span of a paged cache, and the merging of spans.
//
// A query's summary of a span is its weighted values, then the peak score, then the sum of the
// weights. Spans lie at fixed positions and merge in order, so neither the queries that share a
// tile nor the thread that takes a span can change a result.
#pragma once

#include "caches.h"
#include "prefetch.h"

int summary_floats(int head_size) { return padded(head_size) + 16; }

// sums[q][v] += factors[q][k] * vector(k, v) for k in [first, end): both products of attention.
template <int QUERIES, int VECTORS, class Read>
INLINE void accumulate_tile(Floats (&sums)[QUERIES][VECTORS],
                            const float *const (&factors)[QUERIES], int first, int end,
                            uintptr_t ahead, int ahead_step, Read vector) {
    for (int k = first; k < end; k++) {
        Floats vectors[VECTORS];
        UNROLLED_FOR (int v = 0; v < VECTORS; v++) vectors[v] = vector(k, v);
        UNROLLED_FOR (int done = 0; done < ahead_step; done += CACHE_LINE)
            prefetch_line<(QUERIES < TILE_QUERIES) * SHORT_PAUSE>(
                ahead, smaller(ahead_step, CACHE_LINE));
        UNROLLED_FOR (int q = 0; q < QUERIES; q++)
            UNROLLED_FOR (int v = 0; v < VECTORS; v++)
                sums[q][v] = multiply_add(vectors[v], splat(factors[q][k]), sums[q][v]);
    }
}

// Some queries against one span. Positions count from the span's start.
template <class Cache, int QUERIES>
struct SpanTile {
    static constexpr int WIDTH = TILE_VECTORS * LANES;

    const Attention &attention;
    int query, span;
    int first, end;  // what any of the queries sees
    alignas(64) float weights[QUERIES][SPAN_TOKENS];

    INLINE int first_for(int q) const {
        return larger(attention.first_keys[query + q] - span * SPAN_TOKENS, 0);
    }
    INLINE int end_for(int q) const {
        return smaller<int>(attention.end_keys[query + q] - span * SPAN_TOKENS, SPAN_TOKENS);
    }
    INLINE Cache page_at(int position) const {
        uint8_t *page = attention.pages[(span * SPAN_TOKENS + position) / PAGE_TOKENS];
        return Cache(page + attention.offset, attention.head_size);
    }

    SpanTile(const Attention &attention, int query, int span)
        : attention(attention), query(query), span(span) {
        first = first_for(0);
        end = end_for(0);
        for (int q = 1; q < QUERIES; q++) {
            first = smaller(first, first_for(q));
            end = larger(end, end_for(q));
        }
    }

    // While keys are read, the same page's values are prefetched.
    void score() {
        const float *queries[QUERIES];
        UNROLLED_FOR (int q = 0; q < QUERIES; q++) queries[q] = attention.queries[query + q];
        for (int position = first / WIDTH * WIDTH; position < end; position += WIDTH) {
            Cache page = page_at(position);
            int slot = position % PAGE_TOKENS;
            uintptr_t ahead = uintptr_t(page.values + slot * page.size);
            Floats sums[QUERIES][TILE_VECTORS] = {};
            accumulate_tile(sums, queries, 0, attention.head_size, ahead, WIDTH * sizeof *page.keys,
                            [=](int k, int v) { return page.key(k, slot + v * LANES); });
            UNROLLED_FOR (int q = 0; q < QUERIES; q++)
                UNROLLED_FOR (int v = 0; v < TILE_VECTORS; v++)
                    store(&weights[q][position + v * LANES], sums[q][v] * attention.scale);
        }
    }

    // Caps one query's scores, and hides those that it does not see. Returns their peak.
    INLINE float mask(int q) {
        float *scores = weights[q], cap = attention.cap;
        int own_first = first_for(q), own_end = end_for(q);
        Floats peaks = splat(-INFINITY);
        for (int position = first / LANES * LANES; position < end; position += LANES) {
            Floats score = load<Floats>(scores + position);
            if (cap) score = hyperbolic_tangent(score * (1 / cap)) * cap;
            if (position < own_first || position + LANES > own_end) {
                Ints positions = lane_numbers() + position;
                score =
                    ((positions >= own_first) & (positions < own_end)) ? score : splat(-INFINITY);
            }
            store(scores + position, score);
            peaks = larger(peaks, score);
        }
        return larger(largest_of<float>(peaks), -__FLT_MAX__);
    }

    // Turns scores to weights, which are exactly zero where a query does not see. The queries go
    // side by side, since one exponential is a long chain in which each step awaits the last.
    void softmax(float *terms, int stride) {
        float peaks[QUERIES];
        for (int q = 0; q < QUERIES; q++) peaks[q] = mask(q);
        Floats totals[QUERIES] = {};
        for (int position = first / LANES * LANES; position < end; position += LANES)
            UNROLLED_FOR (int q = 0; q < QUERIES; q++) {
                Floats weight = exponential(load<Floats>(weights[q] + position) - peaks[q]);
                store(weights[q] + position, weight);
                totals[q] += weight;
            }
        UNROLLED_FOR (int q = 0; q < QUERIES; q++) {
            terms[q * stride] = peaks[q];
            terms[q * stride + 1] = sum_of<float>(totals[q]);
        }
    }

    // Only written positions are multiplied. Meanwhile the next span's keys are prefetched.
    template <int VECTORS>
    INLINE void weigh(int dimension, float *summaries, int stride) {
        Floats sums[QUERIES][VECTORS] = {};
        int last = attention.last_key - span * SPAN_TOKENS;
        for (int start = first / PAGE_TOKENS * PAGE_TOKENS; start < end; start += PAGE_TOKENS) {
            Cache page = page_at(start),
                  next = page_at(start + SPAN_TOKENS <= last ? start + SPAN_TOKENS : start);
            uintptr_t ahead = uintptr_t(next.keys + dimension * PAGE_TOKENS);
            const float *factors[QUERIES];
            UNROLLED_FOR (int q = 0; q < QUERIES; q++) factors[q] = weights[q] + start;
            accumulate_tile(sums, factors, larger(first - start, 0),
                            smaller<int>(end - start, PAGE_TOKENS), ahead,
                            VECTORS * LANES * sizeof *page.keys,
                            [=](int k, int v) { return page.value(k, dimension + v * LANES); });
        }
        UNROLLED_FOR (int q = 0; q < QUERIES; q++)
            UNROLLED_FOR (int v = 0; v < VECTORS; v++)
                store(summaries + q * stride + dimension + v * LANES, sums[q][v]);
    }

    void summarize(float *summaries) {
        int size = padded(attention.head_size), stride = summary_floats(size);
        if (first >= end) {
            for (int q = 0; q < QUERIES; q++) summaries[q * stride + size + 1] = 0;
            return;
        }
        score();
        softmax(summaries + size, stride);
        int dimension = 0;
        for (; dimension + WIDTH <= size; dimension += WIDTH)
            weigh<TILE_VECTORS>(dimension, summaries, stride);
        if constexpr (WIDTH > BLOCK_COLUMNS)
            if (dimension < size) weigh<BLOCK_VECTORS>(dimension, summaries, stride);
    }
};

template <class Cache, int QUERIES = TILE_QUERIES>
void summarize_from(const Attention &attention, int query, int span, float *summaries) {
    for (; query + QUERIES <= attention.query_count; query += QUERIES)
        SpanTile<Cache, QUERIES>(attention, query, span)
            .summarize(summaries + query * summary_floats(attention.head_size));
    if constexpr (QUERIES > 1)
        summarize_from<Cache, QUERIES - 1>(attention, query, span, summaries);
}

template <class Cache>
void summarize(const Attention *attention, int span, float *summaries) {
    summarize_from<Cache>(*attention, 0, span, summaries);
}

// A summary whose sum of weights is zero is empty, whatever else it holds.
void merge_summary(float *total, const float *next, int head_size) {
    int size = padded(head_size);
    if (next[size + 1] == 0) return;
    if (total[size + 1] == 0) return (void)memcpy(total, next, (size + 2) * sizeof(float));
    float peak = larger(total[size], next[size]);
    Floats kept = exponential(splat(total[size] - peak)),
           added = exponential(splat(next[size] - peak));
    for_lanes(0, size, [=](Lanes at) {
        at.put(total, multiply_add(at.of(next), added, at.of(total) * kept));
    });
    total[size] = peak;
    total[size + 1] = total[size + 1] * kept[0] + next[size + 1] * added[0];
}

void finish_summary(float *out, const float *total, int head_size) {
    float factor = 1 / total[padded(head_size) + 1];
    for_lanes(0, head_size, [=](Lanes at) { at.put(out, at.of(total) * factor); });
}

constexpr CacheFormat CACHE_FORMATS[] = {
    {"F16", HalfCache::head_bytes, write_kv<HalfCache>, summarize<HalfCache>},
    {"Q8_0", ByteCache::head_bytes, write_kv<ByteCache>, summarize<ByteCache>},
    {},
};
