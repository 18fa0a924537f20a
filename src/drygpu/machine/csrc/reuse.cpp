// A block belongs to the stream that allocated it. Once it is freed, CUDA's allocator gives it to that stream's next
// tensor at once, and waits for another stream's use of it only if record_stream was called.
#include <deque>

#include "core.h"

namespace drygpu {

struct FreedInUse {
  StreamSlot home;
  size_t size;
  Loan loan;
};

constexpr size_t kFreedBlocksKept = 64;
static auto& g_freed_in_use = *new std::deque<FreedInUse>;  // under the clocks' mutex, as every loan is
static std::atomic<bool> g_any_freed_in_use{false};

static uint64_t bit_of(StreamSlot stream) { return uint64_t{1} << stream % kStreamsPerGpu % 64; }

void note_recorded_stream(const c10::DataPtr& pointer, const c10::Stream& stream) {
  if (Block* block = pointer.cast_context<Block>(free_block))
    block->recorded |= bit_of(slot_of(block->device, stream.id()));
}

DRYGPU_RARE static void inherit_loan(Block& block) {
  std::lock_guard lock(fork_safe_mutex<Clock>());
  std::erase_if(g_freed_in_use, [](const FreedInUse& freed) { return comes_after(freed.home, freed.loan.use); });
  auto reused = std::ranges::find_if(g_freed_in_use, [&](const FreedInUse& freed) {
    return freed.home == block.home && freed.size >= block.size && (freed.size > kMiB) == (block.size > kMiB);
  });
  if (reused != g_freed_in_use.end()) {
    block.loan = std::make_unique<Loan>(Loan{reused->loan.use, reused->loan.made, true});
    g_freed_in_use.erase(reused);
  }
  g_any_freed_in_use = !g_freed_in_use.empty();
}

void note_allocation(Block& block) {
  if (C10_UNLIKELY(g_any_freed_in_use.load(std::memory_order_relaxed)) && !g_capturing[block.home]) inherit_loan(block);
}

void note_stream_use(Block& block, const Access& now) {
  std::unique_ptr<Loan> inherited;
  {
    std::lock_guard lock(fork_safe_mutex<Clock>());
    if (block.loan && block.loan->inherited) inherited = std::move(block.loan);
    if (inherited && comes_after(now.stream, inherited->use)) inherited.reset();
    // What has no line is autograd's, which answers for the side streams that it works on.
    if (now.stream != block.home && now.site)
      block.loan = std::make_unique<Loan>(Loan{now, block.site, false});
    else if (block.loan && block.loan->use.stream == now.stream && now.stream % kStreamsPerGpu == 0)
      block.loan->use.epoch = now.epoch;
  }
  if (inherited)
    ask("reused_early", {address_of(inherited->made), block.home % kStreamsPerGpu, address_of(inherited->use.site),
                         inherited->use.stream % kStreamsPerGpu, address_of(block.site), block.device});
}

void note_free(const Block& block) {
  const Loan& loan = *block.loan;
  if (loan.inherited || block.recorded & bit_of(loan.use.stream) || g_capturing[loan.use.stream]) return;
  std::lock_guard lock(fork_safe_mutex<Clock>());
  if (g_freed_in_use.size() == kFreedBlocksKept) g_freed_in_use.pop_front();
  g_freed_in_use.push_back({block.home, block.size, loan});
  g_any_freed_in_use = true;
}

void forget_freed_blocks() {
  std::lock_guard lock(fork_safe_mutex<Clock>());
  g_freed_in_use.clear();
}

}  // namespace drygpu
