// A mixture of experts: the router's choice for each row, and the chosen experts, with rows grouped by expert.
#pragma once

#include <limits>
#include <numeric>

#include "linear.h"

namespace {

// The fields after the bias are those of `Routing` in kernels/experts.py.
struct Router {
  const Weights* gate;
  const float* bias;  // With a bias, [experts], the scores are sigmoids. Without, they are a softmax.
  int64_t top_k, normalise, num_groups, top_groups;
  double scale;
};

struct RouteArgs {
  const Router* router;
  const float* x;       // [rows][hidden]
  int64_t* expert_ids;  // [rows][top_k]
  float* weights;       // [rows][top_k]
  int64_t rows;
};

constexpr int kExpertsScoredPerGroup = 2;
constexpr float kNormalisingEpsilon = 1e-20f;

// Sums in double precision and in order, as torch's running sum does.
inline float sum_in_order(const float* x, int64_t count) { return std::accumulate(x, x + count, 0.0); }

// Finds the indices of the `wanted` largest scores, the largest first. Of equal ones, the first wins.
// They are distinct and in range whatever the scores are, NaN included.
inline void find_largest(const float* scores, int64_t count, int64_t wanted, int64_t* found) {
  for (int64_t i = 0; i < count; ++i) {
    int64_t place = std::min(i, wanted);
    for (; place > 0 && scores[i] > scores[found[place - 1]]; --place) {
      if (place < wanted) found[place] = found[place - 1];
    }
    if (place < wanted) found[place] = i;
  }
}

// Masks the other groups' experts. A group scores the sum of its best experts' scores.
inline void keep_best_groups(const Router& router, float* scores, int64_t count) {
  const int64_t size = count / router.num_groups, num_scored = std::min<int64_t>(kExpertsScoredPerGroup, size);
  std::vector<float> group_scores(router.num_groups);
  for (int64_t group = 0; group < router.num_groups; ++group) {
    int64_t best[kExpertsScoredPerGroup];
    find_largest(scores + group * size, size, num_scored, best);
    for (int64_t i = 0; i < num_scored; ++i) group_scores[group] += scores[group * size + best[i]];
  }
  std::vector<int64_t> ranking(router.num_groups);
  find_largest(group_scores.data(), router.num_groups, router.num_groups, ranking.data());
  for (int64_t rank = router.top_groups; rank < router.num_groups; ++rank) {
    std::fill_n(scores + ranking[rank] * size, size, -std::numeric_limits<float>::infinity());
  }
}

// Replaces one row's logits by its scores.
inline void score_experts(const Router& router, float* x, int64_t count) {
  const float top = *std::max_element(x, x + count);
  for (int64_t i = 0; i < count; i += kLanes) {
    const Vec logits = load_first(x + i, count - i);
    store_first(x + i, router.bias ? sigmoid(logits) : exp(logits - top), count - i);
  }
  if (router.bias) return;
  const float total = sum_in_order(x, count);
  for (int64_t i = 0; i < count; ++i) x[i] /= total;
}

inline void route(const RouteArgs& a) {
  const Router& router = *a.router;
  const int64_t count = router.gate->columns, top_k = router.top_k;
  const Temporary logits(a.rows * count), choice_scores(count);
  linear({router.gate, a.x, nullptr, logits, a.rows, count});
  for (int64_t row = 0; row < a.rows; ++row) {
    float* const scores = logits + row * count;
    int64_t* const ids = a.expert_ids + row * top_k;
    float* const weights = a.weights + row * top_k;
    score_experts(router, scores, count);
    for (int64_t i = 0; i < count; ++i) choice_scores[i] = router.bias ? scores[i] + router.bias[i] : scores[i];
    if (router.top_groups < router.num_groups) keep_best_groups(router, choice_scores, count);
    find_largest(choice_scores, count, top_k, ids);
    for (int64_t i = 0; i < top_k; ++i) weights[i] = scores[ids[i]];
    const float total = router.normalise ? sum_in_order(weights, top_k) + kNormalisingEpsilon : 1.0f;
    for (int64_t i = 0; i < top_k; ++i) weights[i] = weights[i] / total * static_cast<float>(router.scale);
  }
}

// Both are null for an expert that another rank holds.
struct GatedMlp {
  const Weights *gate_and_up, *down;
};

inline void run_mlp(const GatedMlp& mlp, const float* x, int64_t rows, const float* residual, float* out) {
  const Temporary units(rows * mlp.down->depth);
  linear({mlp.gate_and_up, x, nullptr, units, rows, mlp.down->depth});
  linear({mlp.down, units, residual, out, rows, mlp.down->columns});
}

struct Experts {
  const GatedMlp* by_id;
  int64_t count, hidden;
};

struct ExpertsArgs {
  const Experts* experts;
  const float* x;             // [rows][hidden]
  const int64_t* expert_ids;  // [rows][top_k]. An id outside the experts adds nothing.
  const float* weights;       // [rows][top_k]
  float* out;                 // [rows][hidden]
  int64_t rows, top_k;
};

// Each expert's weights are read once, for all its rows. A row adds its experts in the order of their ids.
inline void run_experts(const ExpertsArgs& a) {
  const int64_t hidden = a.experts->hidden;
  std::vector<int64_t> choices(a.rows * a.top_k);
  std::iota(choices.begin(), choices.end(), 0);
  const auto by_expert = [&](int64_t first, int64_t second) { return a.expert_ids[first] < a.expert_ids[second]; };
  std::stable_sort(choices.begin(), choices.end(), by_expert);
  std::fill_n(a.out, a.rows * hidden, 0.0f);
  for (auto first = choices.begin(), end = first; first < choices.end(); first = end) {
    end = std::upper_bound(first, choices.end(), *first, by_expert);
    const int64_t id = a.expert_ids[*first], count = end - first;
    if (id < 0 || id >= a.experts->count || !a.experts->by_id[id].down) continue;
    const Temporary rows(count * hidden);
    for (int64_t i = 0; i < count; ++i) std::copy_n(a.x + first[i] / a.top_k * hidden, hidden, rows + i * hidden);
    run_mlp(a.experts->by_id[id], rows, count, nullptr, rows);
    for (int64_t i = 0; i < count; ++i) {
      float* __restrict sum = a.out + first[i] / a.top_k * hidden;
      const float* __restrict result = rows + i * hidden;
      const float weight = a.weights[first[i]];
      for (int64_t d = 0; d < hidden; ++d) sum[d] += result[d] * weight;
    }
  }
}

}  // namespace
