/* store.c - backup, fsck and gc. */
#include <stdlib.h>
#include <unistd.h>

#include "base/files/file.h"
#include "base/size.h"
#include "tui/cli/output.h"
#include "tui/client/reply.h"
#include "tui/commands/runners.h"

static void print_backup(const json_t *report)
{
    print_line("Backed up the catalog and %lld files, %s", integer_at(report, "blobs"),
               size_text(integer_at(report, "bytes")).text);
    print_line("To restore it, start lorad with a copy of the folder as --state");
}

bool run_backup(struct invocation *invocation, struct error *err)
{
    const char *folder = operand(invocation, 0);
    char *absolute = NULL;
    if (*folder != '/') {
        if (invocation->address.url || !*folder)
            return fail_usage(
                invocation, err,
                "the daemon writes the backup, so give an absolute path on its machine");
        char *here = get_current_dir_name();
        if (!here)
            return fail_errno(err, "find the current folder");
        folder = absolute = path_join(here, folder);
        free(here);
    }
    json_t *body = arguments_of(invocation, "folder", folder);
    free(absolute);
    return present(invocation, client_post(invocation->client, "/admin/backup", body, err),
                   print_backup);
}

static void print_check(const json_t *report)
{
    size_t i, j;
    const json_t *problem, *adapter;
    json_array_foreach (json_object_get(report, "problems"), i, problem) {
        print_line("%s", text_at(problem, "error"));
        json_array_foreach (json_object_get(problem, "adapters"), j, adapter)
            print_line("  needed by %s", json_string_value(adapter));
    }
    print_line("Checked the catalog and %lld files, %s%s", integer_at(report, "blobs"),
               size_text(integer_at(report, "bytes")).text,
               true_at(report, "clean") ? ": clean" : "");
}

bool run_fsck(struct invocation *invocation, struct error *err)
{
    json_t *report = client_post(invocation->client, "/admin/fsck", NULL, err);
    size_t problems = json_array_size(json_object_get(report, "problems"));
    return present(invocation, report, print_check) &&
           (!problems ||
            fail(err, ERR_CORRUPT,
                 "problems found: %zu; adding a version again from its source repairs its files",
                 problems));
}

static void print_collected(const json_t *report)
{
    print_line("Deleted %lld files, %s", integer_at(report, "removed_files"),
               size_text(integer_at(report, "freed_bytes")).text);
}

bool run_gc(struct invocation *invocation, struct error *err)
{
    return present(invocation, client_post(invocation->client, "/admin/gc", NULL, err),
                   print_collected);
}
