// A search's loops, compiled for AVX-512 F, BW, DQ and VL.
#include "pairs.h"

namespace anygemm {
const SearchLoops avx512_search_loops = search_loops;
}
