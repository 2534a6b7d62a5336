// Runs the passes of a reproducible product on arrays from a test, for processors that only an emulator provides.
//
// Each array comes after its size in bytes. For each product it reads the tables, a and the transpose of b, and writes
// the planes and magnitudes of each. It then reads the planes' sums and the sizes, and writes the result.
#include <cstdio>
#include <cstdlib>

#include "residues.h"

using namespace anygemm;

template <class T>
std::vector<T> receive() {
    std::int64_t bytes;
    if (std::fread(&bytes, sizeof bytes, 1, stdin) != 1) std::exit(0);
    std::vector<T> values(bytes / sizeof(T));
    if (std::fread(values.data(), sizeof(T), values.size(), stdin) != values.size()) std::exit(1);
    return values;
}

template <class T>
void send(const std::vector<T>& values) {
    std::fwrite(values.data(), sizeof(T), values.size(), stdout);
    std::fflush(stdout);
}

template <class T>
void multiply(const Splitter& splitter, const Rebuilder& rebuilder, Index k) {
    std::vector<T> values[2];
    std::vector<LineFacts> facts[2];
    for (int side = 0; side < 2; ++side) {
        values[side] = receive<T>();
        const Index lines = values[side].size() / k, sampled = (k + 3) / 4;
        std::vector<Byte> planes(splitter.planes.size() * lines * k), magnitudes(lines * sampled);
        for (Index i = 0; i < lines; ++i) {
            facts[side].push_back(
                splitter.split(&values[side][i * k], k, &planes[i * k], lines * k, &magnitudes[i * sampled]));
        }
        send(planes), send(magnitudes);
    }
    const auto sums = receive<Byte>();
    const auto sizes = receive<std::uint16_t>();
    const Index m = facts[0].size(), n = facts[1].size();
    const auto bytes = [](const T* line) { return reinterpret_cast<const Byte*>(line); };
    std::vector<T> result(m * n);
    for (Index i = 0; i < m; ++i) {
        rebuilder.rebuild({&sums[4 * i * n], 4 * m * n, n, &sizes[i * n], &facts[0][i], facts[1].data(),
                           bytes(&values[0][i * k]), bytes(values[1].data()), k * Index(sizeof(T)), k},
                          &result[i * n]);
    }
    send(result);
}

int main() {
    constexpr decltype(&multiply<float>) formats[] = {multiply<float>, multiply<double>, multiply<std::complex<float>>,
                                                      multiply<std::complex<double>>};
    for (;;) {
        const auto sizes = receive<int>();  // The format's place, K, and the bits of the squares and the fractions.
        const Splitter splitter = {receive<std::array<int, 3>>(), sizes[2], true, false};
        const Rebuilder rebuilder = {receive<int>(), receive<int>(), receive<int>(),      receive<int>(),
                                     sizes[3],       false,          receive<float>()[0], false};
        formats[sizes[0]](splitter, rebuilder, sizes[1]);
    }
}
