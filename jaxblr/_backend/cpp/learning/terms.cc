// The kernels on the model of terms. This file is compiled once for each instruction set.
#include "learning/blocks.h"
#include "learning/pooling.h"

namespace jaxblr::INSTRUCTION_SET {
namespace {

void for_each_member(const Call& call, const std::function<void(Index)>& f) {
  call.threads.run(call.members, 1e5 * call.members, [&] { return f; });
}

}  // namespace

void learn_pooled(const Call& call) {
  for_each_member(call, [&](Index i) { terms::PoolingMember(call, i).with_shared_noise(); });
}

void learn_noises(const Call& call) {
  for_each_member(call, [&](Index i) { terms::PoolingMember(call, i).with_independent_noises(); });
}

void learn_blocks(const Call& call) {
  for_each_member(call, [&](Index i) { terms::search_blocks(call, i); });
}

void block_mixture(const Call& call) {
  for_each_member(call, [&](Index i) { terms::integrate_blocks(call, i); });
}

}  // namespace jaxblr::INSTRUCTION_SET
