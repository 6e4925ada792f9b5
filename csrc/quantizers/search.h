// How a group of weights is laid on a grid of levels: weight = scale * level + offset.
#pragma once

#include "../formats/iq4_levels.h"
#include "floats.h"

namespace quantizers {

// A grid takes numbers between its ends. It gives the nearest level, or that level's code: its
// rank from the lowest.
template <int Lowest, int Highest>
struct EvenGrid {
    static constexpr float lowest = Lowest, highest = Highest;
    static constexpr float end_step = 1;

    static Ints code(Floats number) { return truncated(number + (0.5f - lowest)); }
    // Floats this large have no fraction, so the addition rounds.
    static Floats level(Floats number) { return number + 0x1.8p23f - 0x1.8p23f; }
};

// IQ4_NL's levels, which crowd where weights do.
struct BellGrid {
    static constexpr const float *levels = IQ4_LEVELS<float>;
    static constexpr float lowest = levels[0], highest = levels[15];
    static constexpr float end_step = levels[1] - levels[0];

    // Neighbouring levels meet at a multiple of one half, so a table of halves is exact.
    static constexpr int cells = 2 * int(highest - lowest) + 1;
    struct Table {
        int32_t codes[cells];
        float levels[cells];
    };
    static constexpr Table table = [] {
        Table made = {};
        for (int cell = 0, code = 0; cell < cells; cell++) {
            if (code < 15 && cell + 2 * lowest >= levels[code] + levels[code + 1]) code++;
            made.codes[cell] = code, made.levels[cell] = levels[code];
        }
        return made;
    }();

    template <class Vector, class Entry>
    static Vector look_up(const Entry *entries, Floats number) {
        const Ints cell = truncated(2 * (number - lowest));
        return Vector{entries[cell[0]], entries[cell[1]], entries[cell[2]], entries[cell[3]]};
    }
    static Ints code(Floats number) { return look_up<Ints>(table.codes, number); }
    static Floats level(Floats number) { return look_up<Floats>(table.levels, number); }
};

// Scales too small for any format to store count as zero.
inline float reciprocal(float scale) { return __builtin_fabsf(scale) > 1e-20f ? 1 / scale : 0; }

struct Fit {
    float scale, offset;
};

// A grid that starts at zero takes an offset; the others have none.
template <class Grid>
constexpr bool takes_offset = Grid::lowest == 0;

// Maps weights to numbers between the ends of a grid. It clamps before it scales, because for
// x86 GCC makes one instruction of a variable bound and four of a constant one.
template <class Grid>
struct Ruler {
    Floats floor, ceiling;
    float offset, inverse;

    explicit Ruler(Fit fit) : offset(fit.offset), inverse(reciprocal(fit.scale)) {
        const Floats first = splat(fit.scale) * Grid::lowest;
        const Floats last = splat(fit.scale) * Grid::highest;
        floor = lesser(first, last), ceiling = greater(first, last);
    }

    Floats operator()(Floats weight) const {
        if (takes_offset<Grid>) weight -= offset;
        return lesser(greater(weight, floor), ceiling) * inverse;
    }
};

// `Size` weights that share a fit.
template <class Grid, int Size>
struct Group {
    static constexpr bool has_offset = takes_offset<Grid>;
    static constexpr int vectors = Size / LANES;
    Floats weights[vectors];
    float low, high;

    Group() = default;
    explicit Group(const float *from) {
        memcpy(weights, from, sizeof weights);
        Floats lows = weights[0], highs = weights[0];
        for (Floats weight : weights) lows = lesser(lows, weight), highs = greater(highs, weight);
        low = least(lows), high = most(highs);
    }

    // The weight of largest magnitude. It belongs at the negative end, where grids are longer.
    float extreme() const { return high > -low ? high : low; }

    // The fit that puts the outermost weights exactly on the ends of the grid.
    Fit spanning() const {
        if (has_offset) return {(high - low) / Grid::highest, low};
        if (Grid::lowest == -Grid::highest) return {greater(high, -low) / Grid::highest, 0};
        return {extreme() / Grid::lowest, 0};
    }

    void write_codes(Fit fit, uint8_t *codes) const {
        const Ruler<Grid> ruler(fit);
        int32_t wide[Size];
        for (int i = 0; i < vectors; i++) {
            const Ints code = Grid::code(ruler(weights[i]));
            memcpy(wide + i * LANES, &code, sizeof code);
        }
        for (int i = 0; i < Size; i++) codes[i] = uint8_t(wide[i]);
    }
};

// Looks for the fit of least squared error. Errors in large weights count for more, because
// plain least squares clips and shrinks just the weights that matter most to a model.
template <class Grid, int Size>
struct Search : Group<Grid, Size> {
    using Base = Group<Grid, Size>;
    using Base::has_offset, Base::vectors, Base::weights, Base::low, Base::high, Base::extreme;
    Floats importance[vectors];
    float total_importance, weighted_sum;

    Search() = default;
    explicit Search(const float *from) : Base(from) {
        Floats magnitudes = {}, total = {}, weighted = {};
        for (Floats weight : weights) magnitudes += magnitude(weight);
        const float typical = sum(magnitudes) / Size;
        for (int i = 0; i < vectors; i++) {
            importance[i] = magnitude(weights[i]) + typical;
            total += importance[i];
            weighted += importance[i] * weights[i];
        }
        total_importance = sum(total), weighted_sum = sum(weighted);
    }

    float error(Fit fit) const {
        const Ruler<Grid> ruler(fit);
        Floats error = {};
        for (int i = 0; i < vectors; i++) {
            const Floats level = Grid::level(ruler(weights[i]));
            const Floats miss = level * fit.scale + fit.offset - weights[i];
            error += importance[i] * miss * miss;
        }
        return sum(error);
    }

    struct Trial {
        Fit fit;
        float gain;  // how much less error than storing zeros
    };

    // Rounds the weights by `guess`, then solves for the fit that suits those levels best.
    // An offset is never positive, since the formats that search for one only subtract it.
    Trial refined(Fit guess) const {
        const Ruler<Grid> ruler(guess);
        Floats level_sums = {}, square_sums = {}, product_sums = {};
        for (int i = 0; i < vectors; i++) {
            const Floats level = Grid::level(ruler(weights[i]));
            const Floats weighted = importance[i] * level;
            level_sums += weighted;
            square_sums += weighted * level;
            product_sums += weighted * weights[i];
        }
        const float squares = sum(square_sums), products = sum(product_sums);
        Fit fit = {products * reciprocal(squares), 0};
        if (has_offset) {
            const float levels = sum(level_sums), share = reciprocal(total_importance);
            const float spread = squares - levels * levels * share;
            // Below this, all levels are equal but for rounding, and only the offset is left.
            const bool varied = spread > 1e-4f * squares;
            const float scale = varied ? (products - levels * weighted_sum * share) / spread : 0;
            const float offset = (weighted_sum - scale * levels) * share;
            if (offset < 0) fit = {scale, offset};
        }
        return {fit, fit.scale * products + fit.offset * weighted_sum};
    }

    // Tries the outermost weights at several distances from the ends of the grid, in grid steps.
    Fit best() const {
        Trial best = {};
        const auto attempt = [&](Fit guess) {
            const Trial trial = refined(guess);
            if (trial.gain > best.gain) best = trial;
        };
        if (has_offset) {
            constexpr float overhangs[] = {-0.6f, -0.3f, 0.0f, 0.3f, 0.6f};
            const float floor = lesser(low, 0.0f);
            for (float below : overhangs)
                for (float above : overhangs) {
                    const float scale = (high - floor) / (Grid::highest + below + above);
                    attempt({scale, floor + below * scale});
                }
        } else {
            for (float overhang = -1.25f; overhang < 1; overhang += 0.25f) {
                attempt({extreme() / (Grid::lowest - overhang * Grid::end_step), 0});
                attempt({extreme() / (Grid::highest + overhang * Grid::end_step), 0});
            }
        }
        attempt(best.fit);
        return best.fit;
    }
};

// 256 weights whose groups store their scales and offsets as small multiples of two halves.
template <class Grid, int GroupSize, int LeastMultiple, int MostMultiple>
struct SuperBlock {
    using Part = Search<Grid, GroupSize>;
    static constexpr int size = 256, groups = size / GroupSize;
    Half scale_unit, offset_unit;  // the offset is subtracted
    int scales[groups], offsets[groups];
    uint8_t codes[size];

    explicit SuperBlock(const float *weights) {
        Part parts[groups];
        Fit ideal[groups], largest = {};
        for (int g = 0; g < groups; g++) {
            parts[g] = Part(weights + g * GroupSize);
            ideal[g] = parts[g].best();
            if (__builtin_fabsf(ideal[g].scale) > __builtin_fabsf(largest.scale))
                largest.scale = ideal[g].scale;
            largest.offset = lesser(largest.offset, ideal[g].offset);
        }
        scale_unit = Half::of(largest.scale / (LeastMultiple < 0 ? LeastMultiple : MostMultiple));
        offset_unit = Half::of(-largest.offset / MostMultiple);
        for (int g = 0; g < groups; g++)
            parts[g].write_codes(settle(g, parts[g], ideal[g]), codes + g * GroupSize);
    }

    static int nearest_multiple(float value, float unit) {
        using Multiples = EvenGrid<LeastMultiple, MostMultiple>;
        return int(Multiples::level(Ruler<Multiples>({unit, 0})(splat(value)))[0]);
    }

    // The multiples nearest to the ideal are often not the best, so their neighbours are tried.
    Fit settle(int g, const Part &part, Fit ideal) {
        const Fit unit = {scale_unit.value(), -offset_unit.value()};
        const int scale = nearest_multiple(ideal.scale, unit.scale);
        const int offset = nearest_multiple(ideal.offset, unit.offset);
        const int last_offset = Part::has_offset ? lesser(offset + 1, MostMultiple) : 0;
        float least_error = __builtin_inff();
        for (int s = greater(scale - 1, LeastMultiple); s <= lesser(scale + 1, MostMultiple); s++)
            for (int o = greater(offset - 1, 0); o <= last_offset; o++) {
                const float error = part.error({s * unit.scale, o * unit.offset});
                if (error < least_error) least_error = error, scales[g] = s, offsets[g] = o;
            }
        return {scales[g] * unit.scale, offsets[g] * unit.offset};
    }
};

}  // namespace quantizers
