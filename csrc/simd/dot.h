// The integer dot product of a tile, for targets that take one token at a time.
//
// A lane of `codes` holds four weights of one row, as bytes: either 0 to LARGEST, or, where
// LARGEST is SIGNED, any int8 plus the target's SIGNED_BIAS. The target supplies
// Accumulator<LARGEST>, which sums CAPACITY steps exactly before `total` must widen them.
#pragma once

template <int LARGEST, int STEPS, int GROUPS, int TOKENS>
INLINE void dot(Ints (&sums)[GROUPS][TOKENS], const Words *const (&codes)[GROUPS],
                const int8_t *const (&inputs)[TOKENS]) {
    constexpr int CAPACITY = Accumulator<LARGEST>::CAPACITY;
    constexpr int RUN = CAPACITY >= STEPS ? STEPS : CAPACITY >= 4 ? 4 : CAPACITY >= 2 ? 2 : 1;
    UNROLLED_FOR (int first = 0; first < STEPS; first += RUN) {
        Accumulator<LARGEST> running[GROUPS][TOKENS];
        UNROLLED_FOR (int g = 0; g < GROUPS; g++)
            UNROLLED_FOR (int t = 0; t < TOKENS; t++) running[g][t] = {sums[g][t]};
        UNROLLED_FOR (int step = first; step < first + RUN; step++)
            UNROLLED_FOR (int t = 0; t < TOKENS; t++)
                UNROLLED_FOR (int g = 0; g < GROUPS; g++)
                    running[g][t].add(codes[g][step], inputs[t], step);
        UNROLLED_FOR (int g = 0; g < GROUPS; g++)
            UNROLLED_FOR (int t = 0; t < TOKENS; t++) sums[g][t] = running[g][t].total();
    }
}
