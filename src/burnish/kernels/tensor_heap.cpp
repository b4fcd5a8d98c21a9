// An allocator for torch's CPU tensors, which keeps the large ones in a heap of their own. See tensor_heap.py.

#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>
#include <pthread.h>
#include <sys/mman.h>

#include <map>
#include <mutex>
#include <set>

namespace {

constexpr size_t kSmallest = 1 << 16;  // bytes; smaller tensors are left to malloc
constexpr size_t kAlignment = 64;      // as torch's own allocator gives

// Hands out the smallest gap that fits, and joins neighbouring gaps. Pages are touched only when they are first used.
class Heap {
 public:
  Heap(char* start, size_t size) : start_(start), end_(start + size) { add_gap(start, size); }

  bool holds(void* block) const { return start_ <= block && block < end_; }

  void* take(size_t size) {
    if (size > size_t(end_ - start_)) return nullptr;
    size = (size + kAlignment - 1) / kAlignment * kAlignment;
    std::lock_guard<std::mutex> guard(mutex);
    auto fitting = gaps_by_size_.lower_bound({size, nullptr});
    if (fitting == gaps_by_size_.end()) return nullptr;
    auto [room, block] = *fitting;
    remove_gap(gaps_.find(block));
    if (room > size) add_gap(block + size, room - size);
    taken_[block] = size;
    return block;
  }

  void give_back(char* block) {
    std::lock_guard<std::mutex> guard(mutex);
    size_t size = taken_.extract(block).mapped();
    if (auto after = gaps_.find(block + size); after != gaps_.end()) size += remove_gap(after);
    if (auto before = gaps_.lower_bound(block); before != gaps_.begin()) {
      if (--before; before->first + before->second == block) {
        block = before->first;
        size += remove_gap(before);
      }
    }
    add_gap(block, size);
  }

  std::mutex mutex;

 private:
  using Blocks = std::map<char*, size_t>;

  void add_gap(char* block, size_t size) {
    gaps_[block] = size;
    gaps_by_size_.insert({size, block});
  }

  size_t remove_gap(Blocks::iterator gap) {
    auto [block, size] = *gap;
    gaps_by_size_.erase({size, block});
    gaps_.erase(gap);
    return size;
  }

  char *start_, *end_;
  Blocks taken_, gaps_;
  std::set<std::pair<size_t, char*>> gaps_by_size_;
};

Heap* heap;  // never destroyed, since tensors are still freed while the process exits

// It also gets blocks that torch's own allocator gave out earlier, by way of raw_deallocate.
void release(void* block) {
  if (!block) return;
  c10::profiledCPUMemoryReporter().Delete(block);
  heap->holds(block) ? heap->give_back(static_cast<char*>(block)) : c10::free_cpu(block);
}

struct HeapAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    void* block = size >= kSmallest ? heap->take(size) : nullptr;
    if (!block) block = c10::alloc_cpu(size);
    c10::profiledCPUMemoryReporter().New(block, size);
    return {block, block, &release, c10::Device(c10::DeviceType::CPU)};
  }

  c10::DeleterFnPtr raw_deleter() const override { return &release; }

  void copy_data(void* target, const void* source, size_t size) const override {
    default_copy_data(target, source, size);
  }
};

}  // namespace

// Reserves `size` bytes of addresses, and makes this torch's allocator. Returns their start, or null if it cannot.
extern "C" void* install(size_t size) {
  void* start = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) return nullptr;
  madvise(start, size, MADV_HUGEPAGE);
  heap = new Heap(static_cast<char*>(start), size);
  auto unlock = [] { heap->mutex.unlock(); };
  pthread_atfork([] { heap->mutex.lock(); }, unlock, unlock);  // or a child could inherit another thread's lock
  c10::SetCPUAllocator(new HeapAllocator);
  return start;
}
