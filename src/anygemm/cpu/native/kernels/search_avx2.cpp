// A search's loops, compiled with the flags of `avx2.cpp`.
#include "pairs.h"

namespace anygemm {
const SearchLoops avx2_search_loops = search_loops;
}
