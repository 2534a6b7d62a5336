#include "dispatch.h"

#include <atomic>

#if defined(__x86_64__)
#include <cpuid.h>
#endif
#if defined(__linux__)
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__APPLE__)
#include <sys/sysctl.h>
#endif

namespace anygemm {
namespace {

#if defined(__x86_64__)
struct Registers {
    unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
};

Registers cpuid(unsigned leaf, unsigned subleaf) {
    Registers found;
    __get_cpuid_count(leaf, subleaf, &found.eax, &found.ebx, &found.ecx, &found.edx);
    return found;
}

// __builtin_cpu_supports also checks that the operating system saves the registers.
[[maybe_unused]] bool has_avx2() {
    __builtin_cpu_init();
    return (cpuid(1, 0).ecx & bit_F16C) && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
           __builtin_cpu_supports("popcnt");
}

[[maybe_unused]] bool has_avx_vnni() { return has_avx2() && (cpuid(7, 1).eax & 1u << 4); }

[[maybe_unused]] bool has_avx512_vnni() {
    return has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
           __builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("bmi2");
}

[[maybe_unused]] bool has_avx512() {
    return has_avx512_vnni() && __builtin_cpu_supports("avx512vpopcntdq") && __builtin_cpu_supports("avx512vbmi");
}

[[maybe_unused]] bool has_avx512_bf16() { return has_avx512_vnni() && (cpuid(7, 1).eax & 1u << 5); }
#endif

#if defined(ANYGEMM_AMX)
// Linux kills a process that touches the tile registers without having asked for them.
bool has_amx() {
    constexpr unsigned bf16_tile_and_int8 = 1u << 22 | 3u << 24;
    constexpr long request_permission = 0x1023, tile_data = 18;
    return has_avx512() && (cpuid(7, 0).edx & bf16_tile_and_int8) == bf16_tile_and_int8 &&
           syscall(SYS_arch_prctl, request_permission, tile_data) == 0;
}
#endif

#if defined(__aarch64__) && defined(__linux__)
[[maybe_unused]] bool has_neon() { return getauxval(AT_HWCAP) & HWCAP_ASIMDDP; }
[[maybe_unused]] bool has_i8mm() { return has_neon() && (getauxval(AT_HWCAP2) & 1u << 13); }
#elif defined(__aarch64__) && defined(__APPLE__)
[[maybe_unused]] bool has_neon() { return true; }
[[maybe_unused]] bool has_i8mm() {
    int found = 0;
    std::size_t size = sizeof found;
    return sysctlbyname("hw.optional.arm.FEAT_I8MM", &found, &size, nullptr, 0) == 0 && found;
}
#elif defined(__aarch64__)
[[maybe_unused]] bool has_neon() { return false; }
[[maybe_unused]] bool has_i8mm() { return false; }
#endif

std::atomic<const RowKernels*> chosen_rows{nullptr};

}  // namespace

std::vector<const KernelSet*> usable_kernel_sets() {
    std::vector<const KernelSet*> sets;
#if defined(ANYGEMM_AMX)
    if (has_amx()) sets.push_back(&amx_kernels);
#endif
#if defined(ANYGEMM_AVX512_BF16)
    if (has_avx512_bf16()) sets.push_back(&avx512_bf16_kernels);
#endif
#if defined(ANYGEMM_AVX512)
    if (has_avx512()) sets.push_back(&avx512_kernels);
#endif
#if defined(ANYGEMM_AVX512_VNNI)
    if (has_avx512_vnni()) sets.push_back(&avx512_vnni_kernels);
#endif
#if defined(ANYGEMM_AVX_VNNI)
    if (has_avx_vnni()) sets.push_back(&avx_vnni_kernels);
#endif
#if defined(ANYGEMM_AVX2)
    if (has_avx2()) sets.push_back(&avx2_kernels);
#endif
#if defined(ANYGEMM_I8MM)
    if (has_i8mm()) sets.push_back(&i8mm_kernels);
#endif
#if defined(ANYGEMM_NEON)
    if (has_neon()) sets.push_back(&neon_kernels);
#endif
    sets.push_back(&portable_kernels);
    return sets;
}

const RowKernels& row_kernels() {
    if (!chosen_rows.load(std::memory_order_relaxed)) use_row_kernels(usable_kernel_sets().front()->name);
    return *chosen_rows.load(std::memory_order_relaxed);
}

void use_row_kernels(std::string_view instruction_set) {
    bool reached = false;
    for (const KernelSet* set : usable_kernel_sets()) {
        reached = reached || set->name == instruction_set;
        if (reached && set->rows) return chosen_rows.store(set->rows, std::memory_order_relaxed);
    }
}

}  // namespace anygemm
