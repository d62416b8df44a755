/* trace.cu - the time of each kernel of a program, graphs included: LD_PRELOAD=trace.so COMMAND...
 *
 * Kernels overlap, so each is counted from the end of the one before it, and the times add up to
 * the whole. TRACE_LAUNCHES=N also lists the first N launches in order.
 */
#include <cupti.h>
#include <cxxabi.h>
#include <stdio.h>
#include <stdlib.h>

#include <algorithm>
#include <map>
#include <mutex>
#include <string>
#include <vector>

extern "C" {
#include "tests/bench/steps/trace.h"
}

constexpr size_t BUFFER_BYTES = 8 << 20;
constexpr uint64_t IDLE_NS = 50000; /* a longer gap is the host's, and no kernel's */

struct launch {
    const char *name;
    uint64_t start_ns, end_ns;
    int blocks;
    double added_us;
};

/* Never destroyed, since the last report comes at exit. */
static std::vector<launch> &launches = *new std::vector<launch>;
static std::mutex lock;

static void give_buffer(uint8_t **buffer, size_t *size_bytes, size_t *most_records)
{
    *size_bytes = BUFFER_BYTES;
    *buffer = static_cast<uint8_t *>(malloc(BUFFER_BYTES));
    *most_records = 0;
}

static void take_buffer(CUcontext, uint32_t, uint8_t *buffer, size_t, size_t used_bytes)
{
    std::lock_guard<std::mutex> guard(lock);
    CUpti_Activity *record = nullptr;
    while (cuptiActivityGetNextRecord(buffer, used_bytes, &record) == CUPTI_SUCCESS) {
        auto *own = reinterpret_cast<const CUpti_ActivityKernel10 *>(record);
        if (record->kind == CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL)
            launches.push_back(
                {own->name, own->start, own->end, own->gridX * own->gridY * own->gridZ, 0});
    }
    free(buffer);
}

/* Without its result, its namespace and its parameters. */
static std::string short_name(const char *mangled)
{
    char *whole = abi::__cxa_demangle(mangled, nullptr, nullptr, nullptr);
    std::string name = whole ? whole : mangled;
    free(whole);
    for (std::string noise : {"void ", "(anonymous namespace)::", "__nv_"})
        for (size_t at; (at = name.find(noise)) != name.npos;)
            name.erase(at, noise.size());
    size_t length = 0;
    for (int depth = 0; length < name.size() && (depth || name[length] != '('); length++)
        depth += (name[length] == '<') - (name[length] == '>');
    return name.substr(0, std::min<size_t>(length, 110));
}

static void print_kernels(unsigned steps)
{
    struct sum {
        const char *name;
        double us, count;
    };
    std::map<std::string, sum> by_name;
    double total_us = 0;
    for (const launch &own : launches) {
        sum &kernel = by_name[own.name];
        kernel = {own.name, kernel.us + own.added_us / steps, kernel.count + 1.0 / steps};
        total_us += own.added_us / steps;
    }
    std::multimap<double, sum> by_time;
    for (auto &[name, kernel] : by_name)
        by_time.insert({-kernel.us, kernel});
    for (auto &[order, own] : by_time)
        printf("  %9.1f us %5.1f%% = %4.0f x %7.1f us  %s\n", own.us, 100 * own.us / total_us,
               own.count, own.us / own.count, short_name(own.name).c_str());
    printf("  %9.1f us in %zu launches\n", total_us, launches.size() / steps);
}

/* Those of the last step. */
static void print_launches(unsigned steps, size_t count)
{
    size_t each = launches.size() / steps;
    for (size_t i = 0; i < std::min(count, each); i++) {
        const launch &own = launches[launches.size() - each + i];
        printf("  #%-4zu %8.1f us, %8.1f from its start, %6d blocks  %s\n", i, own.added_us,
               (own.end_ns - own.start_ns) / 1e3, own.blocks, short_name(own.name).c_str());
    }
}

void trace_report(unsigned steps)
{
    cuptiActivityFlushAll(CUPTI_ACTIVITY_FLAG_FLUSH_FORCED);
    std::lock_guard<std::mutex> guard(lock);
    std::sort(launches.begin(), launches.end(),
              [](const launch &a, const launch &b) { return a.end_ns < b.end_ns; });
    uint64_t last_end_ns = 0;
    for (launch &own : launches) {
        bool follows = own.start_ns < last_end_ns + IDLE_NS;
        own.added_us = (own.end_ns - (follows ? last_end_ns : own.start_ns)) / 1e3;
        last_end_ns = own.end_ns;
    }
    if (steps && !launches.empty()) {
        const char *listed = getenv("TRACE_LAUNCHES");
        print_kernels(steps);
        print_launches(steps, listed ? atol(listed) : 0);
        fflush(stdout);
    }
    launches.clear();
}

__attribute__((constructor)) static void start()
{
    CUptiResult status = cuptiActivityRegisterCallbacks(give_buffer, take_buffer);
    if (status == CUPTI_SUCCESS)
        status = cuptiActivityEnable(CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL);
    if (status == CUPTI_SUCCESS)
        atexit([] { trace_report(1); });
    else
        fprintf(stderr, "trace: CUPTI fails with error %d\n", status);
}
