// Runs a model's layers in one call. The result has the same bits as separate kernel calls.
#pragma once

#include "experts.h"
#include "mixers.h"

namespace {

struct Moe {
  const Router* router;
  const Experts* experts;
  GatedMlp shared;             // Its layers are null if there is no shared expert.
  const Weights* shared_gate;  // It is null if the shared expert has no gate.
};

// A layer has one mixer and one MLP. The pointers to the other kinds are null.
struct Layer {
  Norm mixer_norm, mlp_norm;
  const AttentionMixer* attention;
  const LatentMixer* latent;
  const DeltaMixer* delta_net;
  const GatedMlp* mlp;
  const Moe* moe;
};

struct StackArgs {
  float* x;  // [rows][hidden], changed in place
  const Layer* layers;
  int64_t num_layers;
  Batch batch;
};

inline void add_experts(const Moe& moe, const float* normed, int64_t rows, float* x) {
  const int64_t hidden = moe.experts->hidden, top_k = moe.router->top_k;
  const Temporary out(rows * hidden), weights(rows * top_k);
  if (moe.shared_gate) {
    const Temporary gates(rows);
    run_mlp(moe.shared, normed, rows, nullptr, out);
    linear({moe.shared_gate, normed, nullptr, gates, rows, 1});
    sigmoids({gates, gates, rows});
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t i = row * hidden; i < (row + 1) * hidden; ++i) x[i] += out[i] * gates[row];
    }
  } else if (moe.shared.down) {
    run_mlp(moe.shared, normed, rows, x, x);
  }
  std::vector<int64_t> expert_ids(rows * top_k);
  route({moe.router, normed, expert_ids.data(), weights, rows});
  run_experts({moe.experts, normed, expert_ids.data(), weights, out, rows, top_k});
  for (int64_t i = 0; i < rows * hidden; ++i) x[i] += out[i];
}

inline void run_stack(const StackArgs& a) {
  const int64_t rows = a.batch.rows;
  const Temporary normed(rows * a.layers->mixer_norm.width);
  for (const Layer* layer = a.layers; layer < a.layers + a.num_layers; ++layer) {
    layer->mixer_norm(a.x, rows, normed);
    if (layer->attention) mix(*layer->attention, a.batch, normed, a.x);
    else if (layer->latent) mix(*layer->latent, a.batch, normed, a.x);
    else mix(*layer->delta_net, a.batch, normed, a.x);
    layer->mlp_norm(a.x, rows, normed);
    if (layer->mlp) run_mlp(*layer->mlp, normed, rows, a.x, a.x);
    else add_experts(*layer->moe, normed, rows, a.x);
  }
}

}  // namespace
