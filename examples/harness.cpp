// Reads a golden exported with `--format bin`, runs the Compressor and its backward, and writes raw results.
// For an aclnn harness, keep the reading and writing and put your launch between them.
//
//   g++ -O2 -std=c++17 -o harness examples/harness.cpp && ./harness GOLDEN_FOLDER RESULT_FOLDER
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <map>
#include <regex>
#include <vector>

namespace fs = std::filesystem;
using Floats = std::vector<float>;

// bfloat16 or float16, as bits.
struct Half {
  int mantissa, bias;
  float decode(uint16_t bits) const {
    int exponent = (bits & 0x7fff) >> mantissa, fraction = bits & ((1 << mantissa) - 1);
    if (exponent > 2 * bias) return fraction ? NAN : bits >> 15 ? -INFINITY : INFINITY;
    float size = std::ldexp(float(fraction + (exponent ? 1 << mantissa : 0)), std::max(exponent, 1) - bias - mantissa);
    return bits >> 15 ? -size : size;
  }
  uint16_t encode(float value) const {
    int infinity = (2 * bias + 1) << mantissa, sign = std::signbit(value) << 15;
    if (!std::isfinite(value)) return sign | infinity | std::isnan(value);
    int exponent = std::max(std::ilogb(value), 1 - bias);
    int steps = int(std::nearbyint(std::ldexp(std::fabs(value), mantissa - exponent)));
    return sign | std::min(((exponent + bias - 1) << mantissa) + steps, infinity);
  }
};

struct Golden {
  fs::path folder;
  std::map<std::string, std::string> dtype;
  std::map<std::string, std::vector<long>> shape;

  // manifest.json describes each tensor on a line of its own. An absent optional input has no line.
  explicit Golden(const fs::path& path) : folder(path) {
    std::ifstream manifest(folder / "manifest.json");
    std::regex entry(R"re(\s*"([^"]+)": \{"dtype": "(\w+)", "shape": \[(.*)\]\},?)re"), number(R"(\d+)");
    std::smatch match;
    for (std::string line; std::getline(manifest, line);) {
      if (!std::regex_match(line, match, entry)) continue;
      dtype[match[1]] = match[2];
      auto& sizes = shape[match[1]];
      for (std::sregex_iterator size(match[3].first, match[3].second, number), end; size != end; ++size)
        sizes.push_back(std::stol(size->str()));
    }
  }
  template <class T> std::vector<T> read(const std::string& name) const {
    if (!dtype.count(name)) return {};
    std::vector<T> values(fs::file_size(folder / (name + ".bin")) / sizeof(T));
    std::ifstream(folder / (name + ".bin"), std::ios::binary).read((char*)values.data(), values.size() * sizeof(T));
    return values;
  }
};

template <class T> void write(const fs::path& file, const std::vector<T>& values) {
  std::ofstream(file, std::ios::binary).write((const char*)values.data(), values.size() * sizeof(T));
}

int main(int argc, char** argv) {
  const Golden golden(argc == 3 ? argv[1] : "");
  if (!golden.dtype.count("x") || golden.dtype.count("norm_weight")) {
    std::cerr << "usage: harness GOLDEN_FOLDER RESULT_FOLDER, for a golden of one call of the plain operator\n";
    return 2;
  }
  const fs::path out = argv[2];
  const Half io = golden.dtype.at("x") == "bfloat16" ? Half{7, 127} : Half{10, 15};
  auto read_io = [&](const char* name) {
    Floats values;
    for (uint16_t bits : golden.read<uint16_t>(name)) values.push_back(io.decode(bits));
    return values;
  };
  auto write_io = [&](const char* file, const Floats& values) {
    std::vector<uint16_t> bits;
    for (float value : values) bits.push_back(io.encode(value));
    write(out / file, bits);
  };
  const Floats x = read_io("x"), d_cmp_kv = read_io("d_cmp_kv"), weights[2] = {read_io("wkv"), read_io("wgate")};
  const Floats ape = golden.read<float>("ape"), history = golden.read<float>("state_cache");
  const auto table = golden.read<int32_t>("state_block_table"), edges = golden.read<int32_t>("cu_seqlens");
  const auto seqused = golden.read<int32_t>("seqused"), start_pos = golden.read<int32_t>("start_pos");
  const long r = golden.read<int64_t>("cmp_ratio")[0], coff = golden.read<int64_t>("coff")[0];
  const bool ring = golden.read<int64_t>("cache_mode")[0] == 2, packed = !edges.empty();
  const bool backward = golden.dtype.count("d_cmp_kv");
  const long B = golden.shape.at("state_block_table")[0], block = golden.shape.at("state_cache")[1];
  const long C = golden.shape.at("wkv")[0], H = golden.shape.at("wkv")[1], D = C / coff, N = coff * r;
  const long T = x.size() / H, S = packed ? 0 : golden.shape.at("x")[1], rows_each = (S + r - 1) / r;
  const long rows = packed ? std::min(T, T / r + B) : B * rows_each;

  Floats cache = history, cmp_kv(rows * D), softmax(rows * N * D), kv(rows * N * D);
  Floats d_x(x.size()), d_weights[2] = {Floats(C * H), Floats(C * H)}, d_ape(r * C);
  for (long b = 0, row = 0; b < B; ++b) {
    const long first = packed ? edges[b] : b * S, length = packed ? edges[b + 1] - first : S;
    const long start = start_pos.empty() ? 0 : start_pos[b], end = start + (seqused.empty() ? length : seqused[b]);
    auto page = [&](long p) { return ring ? table[b] : table[b * (table.size() / B) + p / block]; };
    auto slot = [&](long p) { return (page(p) * block + p % block) * 2 * C; };

    Floats projected((end - start) * 2 * C), d_projected(projected.size());
    for (long p = start; p < end; ++p)
      for (long c = 0; c < 2 * C; ++c) {
        const float *token = &x[(first + p - start) * H], *weight = &weights[c / C][c % C * H];
        float sum = 0;
        for (long h = 0; h < H; ++h) sum += token[h] * weight[h];
        if (c >= C && !ape.empty()) sum += ape[p % r * C + c - C];
        projected[(p - start) * 2 * C + c] = sum;
        if (ring ? p >= (end / r - coff + 1) * r : page(p) != 0) cache[slot(p) + c] = sum;
      }

    if (!packed) row = b * rows_each;
    for (long group = start / r; group < end / r; ++group, ++row)
      for (long d = 0; d < D; ++d) {
        auto position = [&](long n) { return (group - coff + 1 + n % coff) * r + n / coff; };
        auto at = [&](long n) { return (row * N + n) * D + d; };
        float top = -INFINITY, total = 0, pooled = 0;
        for (long n = 0; n < N; ++n) {
          const long p = position(n), c = n % coff * D + d;
          const float* both = p < 0 ? nullptr : p < start ? &history[slot(p)] : &projected[(p - start) * 2 * C];
          kv[at(n)] = both ? both[c] : 0;
          top = std::max(top, softmax[at(n)] = both ? both[C + c] : -INFINITY);
        }
        for (long n = 0; n < N; ++n) total += softmax[at(n)] = std::exp(softmax[at(n)] - top);
        for (long n = 0; n < N; ++n) pooled += (softmax[at(n)] /= total) * kv[at(n)];
        cmp_kv[row * D + d] = pooled;
        for (long n = 0; backward && n < N; ++n) {
          const long p = position(n), c = n % coff * D + d;
          if (p < start) continue;
          float* both = &d_projected[(p - start) * 2 * C];
          both[c] = d_cmp_kv[row * D + d] * softmax[at(n)];
          d_ape[p % r * C + c] += both[C + c] = both[c] * (kv[at(n)] - pooled);
        }
      }

    for (long t = 0; backward && t < end / r * r - start; ++t)
      for (long c = 0; c < 2 * C; ++c) {
        const float gradient = io.decode(io.encode(d_projected[t * 2 * C + c]));
        for (long h = 0; h < H; ++h) {
          d_x[(first + t) * H + h] += gradient * weights[c / C][c % C * H + h];
          d_weights[c / C][c % C * H + h] += gradient * x[(first + t) * H + h];
        }
      }
  }

  fs::create_directories(out);
  write_io("cmp_kv.bin", cmp_kv);
  write(out / "state_cache_out.bin", cache);
  if (!backward) return 0;
  write(out / "softmax_score.bin", softmax);
  write(out / "kv.bin", kv);
  write_io("d_x.bin", d_x);
  write_io("d_wkv.bin", d_weights[0]);
  write_io("d_wgate.bin", d_weights[1]);
  write(out / "d_ape.bin", d_ape);
}
