#include "engine/planning/devices.h"

#include <fcntl.h>
#include <libgen.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/files/file.h"
#include "base/json/json.h"
#include "base/memory.h"
#include "base/os/cgroup.h"
#include "base/size.h"

/* A driver that has to wake several cards can take many seconds. */
#define LIST_TIMEOUT_MS 60000
#define LIST_LIMIT_BYTES (64 * KIB)

/* Relative to lorad's own folder, so that an installed tree can be moved. */
#define INSTALLED_WORKERS "../libexec/lorad"

static uint64_t host_memory_total(void)
{
    uint64_t total = (uint64_t)sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
    uint64_t limit = cgroup_memory_bytes();
    return MIN(total, limit);
}

/* ---- Workers */

static bool find_worker(const char *program, char path[PATH_MAX], struct error *err)
{
    char own[PATH_MAX] = "";
    if (readlink("/proc/self/exe", own, sizeof own - 1) < 0)
        return fail_errno(err, "find this program through /proc/self/exe");
    char *folder = dirname(own);
    snprintf(path, PATH_MAX, "%s/%s", folder, program);
    if (access(path, X_OK) == 0)
        return true;
    snprintf(path, PATH_MAX, "%s/" INSTALLED_WORKERS "/%s", folder, program);
    return access(path, X_OK) == 0 ||
           fail(err, ERR_NOT_FOUND,
                "%s was not built or installed, in %s or its " INSTALLED_WORKERS, program, folder);
}

/* False when the writer goes silent, or says too much. */
static bool read_to_end(int descriptor, struct buffer *out)
{
    struct pollfd readable = {.fd = descriptor, .events = POLLIN};
    while (out->length < LIST_LIMIT_BYTES && poll(&readable, 1, LIST_TIMEOUT_MS) > 0) {
        char bytes[4096];
        ssize_t length = read(descriptor, bytes, sizeof bytes);
        if (length <= 0)
            return length == 0;
        buffer_append(out, bytes, length);
    }
    return false;
}

/* Collects both of the worker's outputs, since the loader's complaints go to standard error. */
static bool run_list(char *path, struct buffer *output, struct error *err)
{
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) != 0)
        return fail_errno(err, "create a pipe");
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, ends[1], STDOUT_FILENO);
    posix_spawn_file_actions_adddup2(&actions, ends[1], STDERR_FILENO);
    pid_t pid;
    int problem =
        posix_spawn(&pid, path, &actions, NULL, (char *[]){path, "--list", NULL}, environ);
    posix_spawn_file_actions_destroy(&actions);
    close(ends[1]);
    bool answered = problem == 0 && read_to_end(ends[0], output);
    close(ends[0]);
    if (problem != 0)
        return fail(err, ERR_DEVICE, "%s can't run: %s", path, strerror(problem));

    if (!answered)
        kill(pid, SIGKILL);
    int status = 0;
    waitpid(pid, &status, 0);
    const char *said = buffer_text(output);
    if (!answered)
        return fail(err, ERR_DEVICE, "%s --list gives no answer", path);
    return status == 0 ||
           fail(err, ERR_DEVICE, "%s can't run: %.*s", path, (int)strcspn(said, "\n"), said);
}

static void add_device(struct device_list *list, enum device_kind kind, uint32_t ordinal)
{
    list->items = xreallocarray(list->items, list->count + 1, sizeof *list->items);
    list->items[list->count++] =
        (struct device_choice){.kind = kind, .ordinal = ordinal, .sharers = 1};
}

/* An empty list stands for all. */
static bool pick_listed(const json_t *listing, const char *worker_path, struct device_list *list,
                        struct error *err)
{
    const json_t *cards = json_field(listing, "devices");
    size_t card_count = json_array_size(cards);
    const char *reason = "the driver lists none";
    if (!json_read_string(listing, "reason", &reason, err))
        return false;
    if (card_count == 0)
        return fail(err, ERR_DEVICE, "no GPU was found: %s", reason);
    if (list->count == 0)
        while (list->count < MIN(card_count, MAX_DEVICES))
            add_device(list, DEVICE_CUDA, list->count);

    for (uint32_t i = 0; i < list->count; i++) {
        struct device_choice *device = &list->items[i];
        const json_t *card = json_array_get(cards, device->ordinal);
        const char *name = "GPU";
        int64_t memory_bytes = 0;
        if (!card)
            return fail(err, ERR_DEVICE, "the GPUs here are numbered 0 to %zu", card_count - 1);
        if (!json_read_string(card, "name", &name, err) ||
            !json_read_integer(card, "memory_bytes", 1, INT64_MAX, &memory_bytes, err))
            return false;
        snprintf(device->description, sizeof device->description, "%s", name);
        snprintf(device->worker_path, sizeof device->worker_path, "%s", worker_path);
        device->memory_bytes = memory_bytes;
    }
    return true;
}

static bool probe_gpus(struct device_list *list, struct error *err)
{
    struct buffer output = {0};
    json_t *listing = NULL;
    char worker_path[PATH_MAX];
    if (find_worker("lorad-cuda", worker_path, err) && run_list(worker_path, &output, err)) {
        /* A library may have printed a warning first. */
        const char *start = strchrnul(buffer_text(&output), '{');
        listing = json_parse(start, strlen(start), "lorad-cuda --list", err);
    }
    bool ok = listing && pick_listed(listing, worker_path, list, err);
    json_decref(listing);
    buffer_free(&output);
    return ok;
}

/* ---- The choice */

/* "auto" and "cuda" leave the list empty. */
static bool parse_gpus(const char *text, struct device_list *list, struct error *err)
{
    if (strcmp(text, "auto") == 0 || strcmp(text, "cuda") == 0)
        return true;
    for (const char *item = text; list->count < MAX_DEVICES; item++) {
        bool prefixed = strncmp(item, "cuda:", 5) == 0;
        item += prefixed ? 5 : 0;
        size_t digits = strspn(item, "0123456789");
        if ((!prefixed && !list->count) || digits == 0 || digits > 4 ||
            (item[digits] && item[digits] != ','))
            return fail(err, ERR_INVALID,
                        "--device: '%s' is not auto, cpu, cuda or cuda:N, or a list such as "
                        "cuda:0,1",
                        text);
        add_device(list, DEVICE_CUDA, strtoul(item, NULL, 10));
        item += digits;
        if (!*item)
            return true;
    }
    return fail(err, ERR_INVALID, "--device: a list can have at most %d GPUs", MAX_DEVICES);
}

/* Also divides a card among the places that name it. */
static void name_gpus(struct device_list *list)
{
    for (uint32_t i = 0; i < list->count; i++) {
        struct device_choice *device = &list->items[i];
        uint32_t before = 0, times = 1;
        for (uint32_t other = 0; other < list->count; other++) {
            bool same = other != i && list->items[other].ordinal == device->ordinal;
            before += same && other < i;
            times += same;
        }
        device->sharers = times;
        if (times > 1)
            snprintf(device->name, sizeof device->name, "cuda:%u/%u", device->ordinal % 10000,
                     before);
        else
            snprintf(device->name, sizeof device->name, "cuda:%u", device->ordinal);
    }
}

static void list_cpu(const char *why, uint64_t memory_bytes, struct device_list *list)
{
    list->count = 0;
    add_device(list, DEVICE_CPU, 0);
    list->items->memory_bytes = memory_bytes;
    snprintf(list->items->name, sizeof list->items->name, "cpu");
    snprintf(list->items->description, sizeof list->items->description, "%.399s", why);
}

bool devices_choose(const char *wanted, struct device_list *out, struct error *err)
{
    *out = (struct device_list){0};
    struct error reason = {.message = "as --device asks"};
    if (strcmp(wanted, "cpu") != 0) {
        if (!parse_gpus(wanted, out, err))
            return false;
        if (probe_gpus(out, &reason)) {
            name_gpus(out);
            return true;
        }
        if (strcmp(wanted, "auto") != 0)
            return fail(err, reason.code, "--device %s: %s", wanted, reason.message);
    }
    list_cpu(reason.message, host_memory_total(), out);
    return find_worker("lorad-cpu", out->items->worker_path, err);
}

bool devices_imagine(const char *wanted, uint64_t memory_bytes, struct device_list *out,
                     struct error *err)
{
    static const char description[] = "as --device-memory describes it";
    *out = (struct device_list){0};
    if (strcmp(wanted, "cpu") == 0) {
        list_cpu(description, memory_bytes, out);
        return true;
    }
    if (!parse_gpus(wanted, out, err))
        return false;
    if (out->count == 0)
        add_device(out, DEVICE_CUDA, 0);
    for (uint32_t i = 0; i < out->count; i++) {
        out->items[i].memory_bytes = memory_bytes;
        memcpy(out->items[i].description, description, sizeof description);
    }
    name_gpus(out);
    return true;
}

void devices_repeat(struct device_list *list, uint32_t count)
{
    struct device_choice first = list->items[0];
    list->items = xreallocarray(list->items, count, sizeof *list->items);
    list->count = count;
    for (uint32_t i = 0; count > 1 && i < count; i++) {
        struct device_choice *device = &list->items[i];
        *device = first;
        device->ordinal = first.kind == DEVICE_CPU ? 0 : first.ordinal + i;
        snprintf(device->name, sizeof device->name, "%s:%u",
                 first.kind == DEVICE_CPU ? "cpu" : "cuda", first.ordinal + i);
    }
}

void devices_divide_cpu(struct device_list *list, uint32_t count)
{
    list->items->sharers = count;
    devices_repeat(list, count);
}
