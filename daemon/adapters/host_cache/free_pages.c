#include "adapters/host_cache/free_pages.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"

struct free_run {
    uint32_t first, end;
};

static void remove_run(struct free_pages *free_pages, size_t at)
{
    struct free_run *runs = free_pages->runs;
    memmove(&runs[at], &runs[at + 1], (--free_pages->run_count - at) * sizeof *runs);
}

static void add_run(struct free_pages *free_pages, struct free_run run)
{
    struct free_run *runs = free_pages->runs = array_reserve(
        free_pages->runs, &free_pages->capacity, free_pages->run_count + 1, sizeof *runs);
    size_t at = 0;
    while (at < free_pages->run_count && runs[at].end < run.first)
        at++;
    free_pages->count += run.end - run.first;

    while (at < free_pages->run_count && runs[at].first <= run.end) {
        if (runs[at].end == run.first)
            run.first = runs[at].first;
        else
            run.end = runs[at].end;
        remove_run(free_pages, at);
    }
    memmove(&runs[at + 1], &runs[at], (free_pages->run_count++ - at) * sizeof *runs);
    runs[at] = run;
}

struct free_pages free_pages_new(uint32_t count)
{
    struct free_pages free_pages = {0};
    add_run(&free_pages, (struct free_run){0, count});
    return free_pages;
}

void free_pages_end(struct free_pages *free_pages)
{
    free(free_pages->runs);
}

void free_pages_take(struct free_pages *free_pages, uint32_t count, uint32_t *pages)
{
    assert(count <= free_pages->count);
    struct free_run *runs = free_pages->runs;
    size_t at = 0;
    while (at < free_pages->run_count && runs[at].end - runs[at].first < count)
        at++;
    if (at == free_pages->run_count)
        at = 0;

    for (uint32_t i = 0; i < count; i++) {
        pages[i] = runs[at].first++;
        if (runs[at].first == runs[at].end)
            remove_run(free_pages, at);
    }
    free_pages->count -= count;
}

void free_pages_give(struct free_pages *free_pages, uint32_t count, const uint32_t *pages)
{
    for (uint32_t start = 0, end = 1; start < count; start = end++) {
        while (end < count && pages[end] == pages[end - 1] + 1)
            end++;
        add_run(free_pages, (struct free_run){pages[start], pages[end - 1] + 1});
    }
}
