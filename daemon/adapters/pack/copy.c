#include "adapters/pack/copy.h"

#include <fcntl.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <xxhash.h>

#include "base/files/file.h"
#include "base/log.h"
#include "base/memory.h"
#include "base/os/jobs.h"
#include "base/size.h"

#define RUN_ALIGNMENT 4096
#define SLICE_BYTES MIB /* what a thread reads at a time, and checks while it is in its cache */
#define MAX_READERS 8

struct copy_header {
    char magic[8];
    struct digest packing;
    struct digest content;
    uint64_t used_bytes;
};

static const char copy_magic[8] = "loradpk";

/* An open copy, and where its pages go. */
struct copy {
    char *path;
    int fd;
    uint32_t page_bytes;
    uint32_t page_count;
    uint64_t used_bytes;
    uint64_t *checksums;

    char *memory;
    const uint32_t *pages;
    atomic_uint_least64_t *loaded_bytes;
    atomic_bool failed;
    struct error failure; /* of the thread that set `failed` */
};

static uint64_t run_offset(uint32_t pages)
{
    return round_up(sizeof(struct copy_header) + pages * sizeof(uint64_t), RUN_ALIGNMENT);
}

static size_t bytes_in_page(uint64_t used_bytes, uint32_t page_bytes, uint32_t page)
{
    return MIN(page_bytes, used_bytes - (uint64_t)page * page_bytes);
}

/* ---- Writing */

uint64_t copy_file_bytes(const struct binding *binding)
{
    return run_offset(binding->row.pages) + binding->used_bytes;
}

bool copy_write_unnamed(const struct content_table *contents, const struct binding *binding,
                        const char *path, struct error *err)
{
    uint32_t page_bytes = contents->base.page.bytes;
    size_t head_bytes = run_offset(binding->row.pages);
    struct copy_header *header = xcalloc(1, head_bytes);
    *header = (struct copy_header){.packing = contents->packing, .used_bytes = binding->used_bytes};
    memcpy(header->magic, copy_magic, sizeof copy_magic);
    uint64_t *checksums = (uint64_t *)(header + 1);
    for (uint32_t page = 0; page < binding->row.pages; page++)
        checksums[page] = XXH3_64bits(binding->run + (uint64_t)page * page_bytes,
                                      bytes_in_page(binding->used_bytes, page_bytes, page));

    int fd = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    bool ok = (fd >= 0 || fail_errno(err, "create %s", path)) &&
              file_write_all(fd, path, header, head_bytes, err) &&
              file_write_all(fd, path, binding->run, binding->used_bytes, err);
    if (fd >= 0)
        close(fd);
    free(header);
    return ok;
}

bool copy_name(const char *path, const struct digest *content, struct error *err)
{
    int fd = open(path, O_WRONLY | O_CLOEXEC);
    if (fd < 0)
        return fail_errno(err, "open %s", path);
    bool ok = pwrite(fd, content, sizeof *content, offsetof(struct copy_header, content)) ==
                  sizeof *content ||
              fail_errno(err, "write %s", path);
    close(fd);
    return ok;
}

bool copy_write(const struct content_table *contents, const struct binding *binding,
                const char *path, struct error *err)
{
    return copy_write_unnamed(contents, binding, path, err) &&
           copy_name(path, &binding->row.digest, err);
}

void copy_replace(struct content_table *contents, const struct binding *binding)
{
    char *staged = path_join(binding->view, STORE_PACKED);
    char *path = store_path(contents->store, STORE_PACKED, &binding->row.digest);
    struct error err;
    if (!copy_write(contents, binding, staged, &err) ||
        (rename(staged, path) < 0 && !fail_errno(&err, "store %s", path)))
        log_warning("keeping no packed copy, so the next load will be slow too: %s", err.message);
    free(path);
    free(staged);
}

/* ---- Reading */

/* ERR_NOT_FOUND when there is none for this packing. Whatever it returns, end with close_copy. */
static bool open_copy(struct content_table *contents, const struct digest *content,
                      struct copy *copy, struct error *err)
{
    if (!copy->path)
        copy->path = store_path(contents->store, STORE_PACKED, content);
    copy->fd = -1;
    copy->page_bytes = contents->base.page.bytes;
    uint64_t file_bytes = 0;
    struct copy_header header;
    if (!file_open(copy->path, &copy->fd, &file_bytes, err) ||
        !file_read_at(copy->fd, copy->path, &header, sizeof header, 0, err))
        return false;

    bool intact = memcmp(header.magic, copy_magic, sizeof copy_magic) == 0 &&
                  digest_equal(&header.content, content) && header.used_bytes < file_bytes;
    if (intact && !digest_equal(&header.packing, &contents->packing))
        return fail(err, ERR_NOT_FOUND, "its packed copy was for another base or page layout");
    copy->used_bytes = header.used_bytes;
    copy->page_count = divide_up(header.used_bytes, copy->page_bytes);
    if (!intact || !copy->page_count ||
        run_offset(copy->page_count) + header.used_bytes != file_bytes)
        return fail(err, ERR_CORRUPT, "%s is corrupt", copy->path);

    copy->checksums = xcalloc(copy->page_count, sizeof *copy->checksums);
    return file_read_at(copy->fd, copy->path, copy->checksums,
                        copy->page_count * sizeof *copy->checksums, sizeof header, err);
}

static void close_copy(struct copy *copy)
{
    if (copy->fd >= 0)
        close(copy->fd);
    free(copy->checksums);
    free(copy->path);
}

/* Reads `count` whole pages, from `first` on, to consecutive memory. */
static bool read_pages(const struct copy *copy, uint32_t first, uint32_t count, char *to,
                       struct error *err)
{
    uint64_t start = (uint64_t)first * copy->page_bytes;
    uint64_t room = (uint64_t)count * copy->page_bytes;
    uint64_t length = MIN(room, copy->used_bytes - start);
    if (!file_read_at(copy->fd, copy->path, to, length, run_offset(copy->page_count) + start, err))
        return false;
    memset(to + length, 0, room - length);

    for (uint32_t page = first; page < first + count; page++, to += copy->page_bytes)
        if (XXH3_64bits(to, bytes_in_page(copy->used_bytes, copy->page_bytes, page)) !=
            copy->checksums[page])
            return fail(err, ERR_CORRUPT, "%s is corrupt in page %u", copy->path, page);
    return true;
}

static uint32_t slice_pages(const struct copy *copy)
{
    return divide_up(SLICE_BYTES, copy->page_bytes);
}

static void read_slice(void *context, size_t slice)
{
    struct copy *copy = context;
    uint32_t page = slice * slice_pages(copy);
    uint32_t end = MIN(page + slice_pages(copy), copy->page_count);
    while (page < end && !copy->failed) {
        uint32_t count = 1;
        while (page + count < end && copy->pages[page + count] == copy->pages[page] + count)
            count++;
        char *to = copy->memory + (uint64_t)copy->pages[page] * copy->page_bytes;
        struct error err;
        if (!read_pages(copy, page, count, to, &err) && !atomic_exchange(&copy->failed, true))
            copy->failure = err;
        *copy->loaded_bytes += (uint64_t)count * copy->page_bytes;
        page += count;
    }
}

static bool read_all(struct copy *copy, struct error *err)
{
    size_t slices = divide_up(copy->page_count, slice_pages(copy));
    jobs_for_each(slices > 1 ? MIN(jobs_core_count(), MAX_READERS) : 1, slices, read_slice, copy);
    if (copy->failed)
        *err = copy->failure;
    return !copy->failed;
}

static bool repack(struct content *content, char *memory, const uint32_t *pages, struct error *err)
{
    struct content_table *contents = internals_of(content)->contents;
    struct binding binding;
    bool ok = binding_open_stored(contents, &content->digest, VERIFY_ALL, &binding, err) &&
              (binding.row.pages == content->pages ||
               fail(err, ERR_CORRUPT, "it packs to %u pages, but the catalog says %u",
                    binding.row.pages, content->pages)) &&
              binding_pack(contents, &binding, err);

    uint32_t page_bytes = contents->base.page.bytes;
    for (uint32_t page = 0; ok && page < content->pages; page++) {
        char *to = memory + (uint64_t)pages[page] * page_bytes;
        size_t length = bytes_in_page(binding.used_bytes, page_bytes, page);
        memcpy(to, binding.run + (uint64_t)page * page_bytes, length);
        memset(to + length, 0, page_bytes - length);
    }
    if (ok)
        copy_replace(contents, &binding);
    binding_close(&binding);
    return ok;
}

bool copy_load(struct content *content, char *memory, const uint32_t *pages,
               atomic_uint_least64_t *loaded_bytes, struct error *repacked, struct error *err)
{
    struct copy copy = {.memory = memory, .pages = pages, .loaded_bytes = loaded_bytes};
    if (content->merged)
        copy.path = store_merge_path(internals_of(content)->contents->store, &content->digest);
    repacked->code = ERR_NONE;
    bool ok = open_copy(internals_of(content)->contents, &content->digest, &copy, repacked) &&
              (copy.page_count == content->pages ||
               fail(repacked, ERR_CORRUPT, "%s has the wrong size", copy.path)) &&
              read_all(&copy, repacked);
    close_copy(&copy);
    if (ok)
        return true;
    *loaded_bytes = 0;
    return repack(content, memory, pages, err) || fail_context(err, "%s", content->label);
}

bool copy_verify(struct content_table *contents, const struct digest *content, struct error *err)
{
    struct copy copy = {0};
    bool ok = open_copy(contents, content, &copy, err);
    char *page_memory = xmalloc(copy.page_bytes);
    for (uint32_t page = 0; ok && page < copy.page_count; page++)
        ok = read_pages(&copy, page, 1, page_memory, err);
    free(page_memory);
    close_copy(&copy);
    return ok || err->code == ERR_NOT_FOUND;
}
