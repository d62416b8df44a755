/* hub.c - fetches one source with the environment's settings, and prints the outcome as JSON.
 *
 *   hub SOURCE [select=model|config|no-weights|all] [token=T] [threads=N] [bare=0] [backoff_ms=N]
 *
 * Each thread fetches the same source and prints one line. SIGTERM cancels.
 */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/cli/progress.h"
#include "base/json/json.h"
#include "base/memory.h"
#include "base/os/jobs.h"
#include "hub/hub.h"

static atomic_bool cancelled;

static const char *const code_names[ERR_INTERNAL + 1] = {
    [ERR_INVALID] = "invalid",       [ERR_UNSUPPORTED] = "unsupported",
    [ERR_NOT_FOUND] = "not_found",   [ERR_UNAUTHORIZED] = "unauthorized",
    [ERR_FORBIDDEN] = "forbidden",   [ERR_TOO_LARGE] = "too_large",
    [ERR_OVERLOADED] = "overloaded", [ERR_UNAVAILABLE] = "unavailable",
    [ERR_CANCELLED] = "cancelled",   [ERR_TIMEOUT] = "timeout",
    [ERR_NETWORK] = "network",       [ERR_CORRUPT] = "corrupt",
    [ERR_DISK_FULL] = "disk_full",   [ERR_IO] = "io",
};

static bool select_all(struct hub_file *files, size_t count, void *context, struct error *err)
{
    (void)context, (void)err;
    for (size_t i = 0; i < count; i++)
        files[i].wanted = true;
    return true;
}

static const struct {
    const char *name;
    hub_selector *select;
} selectors[] = {
    {"model", hub_select_model},
    {"config", hub_select_config},
    {"no-weights", hub_select_model_without_weights},
    {"all", select_all},
};

struct job {
    struct hub_settings settings;
    struct hub_request request;
};

struct watcher {
    struct progress display;
    uint64_t done_bytes, total_bytes;
};

static void watch(void *context, uint64_t done_bytes, uint64_t total_bytes)
{
    struct watcher *watcher = context;
    watcher->done_bytes = done_bytes;
    watcher->total_bytes = total_bytes;
    progress_report(&watcher->display, done_bytes, total_bytes);
}

static void print(json_t *outcome)
{
    struct buffer line = {0};
    json_append(&line, outcome);
    puts(line.data);
    buffer_free(&line);
    json_decref(outcome);
}

static void print_error(const struct error *err)
{
    print(json_pack("{soso}", "error", json_text(code_names[err->code]), "message",
                    json_text(err->message)));
}

static void fetch(void *context, size_t index)
{
    (void)index;
    const struct job *job = context;
    struct hub_source_text label = hub_source_text(&job->request.source);
    struct watcher watcher = {.display = progress_start(label.text, PROGRESS_SILENT)};
    struct hub_request request = job->request;
    request.progress = watch;
    request.progress_context = &watcher;

    struct hub_snapshot snapshot;
    struct error err;
    bool ok = hub_fetch(&job->settings, &request, &snapshot, &err);
    progress_finish(&watcher.display);
    if (ok)
        print(json_pack("{sssssIs[II]}", "folder", snapshot.folder, "commit", snapshot.commit,
                        "downloaded", (json_int_t)snapshot.downloaded_bytes, "progress",
                        (json_int_t)watcher.done_bytes, (json_int_t)watcher.total_bytes));
    else
        print_error(&err);
}

static const char *option(char **arguments, const char *prefix, const char *otherwise)
{
    for (; *arguments; arguments++)
        if (strncmp(*arguments, prefix, strlen(prefix)) == 0)
            return *arguments + strlen(prefix);
    return otherwise;
}

static unsigned number(char **arguments, const char *prefix)
{
    return (unsigned)strtoul(option(arguments, prefix, "1"), NULL, 10);
}

static void cancel(int signal_number)
{
    (void)signal_number;
    cancelled = true;
}

int main(int argc, char **argv)
{
    if (argc < 2)
        return 2;
    signal(SIGTERM, cancel);
    signal(SIGXFSZ, SIG_IGN);

    char **options = argv + 2;
    struct job job = {.request = {.token = option(options, "token=", NULL), .cancel = &cancelled}};
    for (size_t i = 0; i < COUNT_OF(selectors); i++)
        if (strcmp(selectors[i].name, option(options, "select=", "model")) == 0)
            job.request.select = selectors[i].select;

    struct error err;
    if (!hub_source_parse(argv[1], number(options, "bare="), &job.request.source, &err) ||
        !hub_settings_from_environment(&job.settings, &err)) {
        print_error(&err);
        return 0;
    }
    job.settings.backoff_ms = number(options, "backoff_ms=");
    unsigned threads = number(options, "threads=");
    jobs_for_each(threads, threads, fetch, &job);
    return 0;
}
