// A search's loops, compiled with the flags of `portable.cpp`.
#include "pairs.h"

namespace anygemm {
const SearchLoops portable_search_loops = search_loops;
}
