// The values that the nibbles of IQ4_NL and IQ4_XS name, for their unpackers and their quantizer.
#pragma once

template <class Number>
constexpr Number IQ4_LEVELS[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                   1,    13,   25,  38,  53,  69,  89,  113};
