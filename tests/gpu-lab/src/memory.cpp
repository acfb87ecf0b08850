// A device's memory as all processes of a host use it. Each locks as many bytes of the device's file as it
// holds, so that its share is given back however it ends.
#include <fcntl.h>
#include <unistd.h>

#include <map>
#include <mutex>

#include "lab.h"

namespace lab {
namespace {

constexpr off_t range_per_process = 1L << 40;
constexpr off_t largest_pid = 1L << 22;

struct Share {
    int file;
    long bytes = 0;
};
std::mutex shares_mutex;
auto& shares = *new std::map<int, Share>;  // never destroyed: torch frees memory at exit

Share& share_of(int device) {
    if (!shares.count(device)) {
        auto path = shared_path("memory-" + host_name() + "-" + std::to_string(physical_gpu(device)));
        shares[device] = {open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666)};
    }
    return shares[device];
}

struct flock range(short type, off_t start, off_t end) {
    return {.l_type = type, .l_whence = SEEK_SET, .l_start = start, .l_len = end - start};
}

size_t locked_by_others(int file, off_t start, off_t end) {
    struct flock found = range(F_WRLCK, start, end);
    if (start >= end || fcntl(file, F_GETLK, &found) || found.l_type == F_UNLCK) return 0;
    return locked_by_others(file, start, found.l_start) + found.l_len +
           locked_by_others(file, found.l_start + found.l_len, end);
}

}  // namespace

void count_memory(int device, long bytes) {
    std::lock_guard lock(shares_mutex);
    Share& share = share_of(device);
    off_t before = getpid() * range_per_process + share.bytes, after = before + bytes;
    struct flock change = bytes > 0 ? range(F_WRLCK, before, after) : range(F_UNLCK, after, before);
    fcntl(share.file, F_SETLK, &change);
    share.bytes += bytes;
}

size_t memory_in_use(int device) {
    std::lock_guard lock(shares_mutex);
    Share& share = share_of(device);
    return share.bytes + locked_by_others(share.file, 0, (largest_pid + 1) * range_per_process);
}

}  // namespace lab
