#include "dispatch.h"

#if defined(ANYGEMM_AVX2)
#include <cpuid.h>
#endif
#if defined(__linux__)
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace anygemm {
namespace {

#if defined(ANYGEMM_AVX2)
// __builtin_cpu_supports also checks that the operating system saves the registers.
bool has_avx2() {
    unsigned eax, ebx, ecx, edx;
    const bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
    return f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("popcnt");
}
#endif

#if defined(ANYGEMM_AVX512)
bool has_avx512() {
    return has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
           __builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512vpopcntdq");
}
#endif

#if defined(ANYGEMM_AMX)
// Linux kills a process that touches the tile registers without having asked for them.
bool has_amx() {
    constexpr unsigned tile_and_int8 = 3u << 24;
    constexpr long request_permission = 0x1023, tile_data = 18;
    unsigned eax, ebx, ecx, edx;
    return has_avx512() && __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && (edx & tile_and_int8) == tile_and_int8 &&
           syscall(SYS_arch_prctl, request_permission, tile_data) == 0;
}
#endif

#if defined(ANYGEMM_NEON)
bool has_neon() {
#if defined(__linux__)
    return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#elif defined(__APPLE__)
    return true;
#else
    return false;
#endif
}
#endif

}  // namespace

std::vector<const KernelSet*> usable_kernel_sets() {
    std::vector<const KernelSet*> sets;
#if defined(ANYGEMM_AMX)
    if (has_amx()) sets.push_back(&amx_kernels);
#endif
#if defined(ANYGEMM_AVX512)
    if (has_avx512()) sets.push_back(&avx512_kernels);
#endif
#if defined(ANYGEMM_AVX2)
    if (has_avx2()) sets.push_back(&avx2_kernels);
#endif
#if defined(ANYGEMM_NEON)
    if (has_neon()) sets.push_back(&neon_kernels);
#endif
    sets.push_back(&portable_kernels);
    return sets;
}

}  // namespace anygemm
