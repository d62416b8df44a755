#include "tui/commands/discovery.h"

#include <fts.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>

#include "base/files/file.h"
#include "base/memory.h"
#include "base/text/cstring.h"

#define CHECKPOINT_PREFIX "checkpoint-"

static bool holds_adapter(const char *folder)
{
    char *config = path_join(folder, "adapter_config.json");
    bool found = path_is_file(config);
    free(config);
    return found;
}

/* Cuts a last "checkpoint-N" off the relative path, and returns the step. */
static unsigned long long take_step(char *path)
{
    char *last = basename(path);
    if (!text_starts_with(last, CHECKPOINT_PREFIX))
        return ULLONG_MAX;
    const char *digits = last + strlen(CHECKPOINT_PREFIX);
    if (!*digits || digits[strspn(digits, "0123456789")])
        return ULLONG_MAX;
    unsigned long long step = strtoull(digits, NULL, 10);
    *(last == path ? last : last - 1) = '\0';
    return step;
}

static void add_finding(struct findings *findings, const char *top, const char *prefix,
                        const FTSENT *entry)
{
    const char *below = entry->fts_path + strlen(top);
    char *relative = xstrdup(below + (*below == '/'));
    struct finding finding = {.folder = xstrdup(entry->fts_path), .step = take_step(relative)};
    if (*relative)
        finding.name = prefix ? path_join(prefix, relative) : xstrdup(relative);
    else
        finding.name = xstrdup(prefix ? prefix : basename(top));
    if (entry->fts_info != FTS_D)
        finding.problem = xasprintf("%s: %s", entry->fts_path, strerror(entry->fts_errno));
    free(relative);
    findings->items =
        array_reserve(findings->items, &findings->capacity, findings->count + 1, sizeof finding);
    findings->items[findings->count++] = finding;
}

static int by_name_then_step(const void *left, const void *right)
{
    const struct finding *a = left, *b = right;
    int order = strcmp(a->name, b->name);
    return order ? order : (a->step > b->step) - (a->step < b->step);
}

/* Links are followed, and fts keeps a loop of them from being entered twice. */
static bool walk(char *top, const char *prefix, struct findings *out, struct error *err)
{
    FTS *tree = fts_open((char *[]){top, NULL}, FTS_LOGICAL | FTS_NOCHDIR, NULL);
    if (!tree)
        return fail_errno(err, "%s", top);
    for (FTSENT *entry; (entry = fts_read(tree));) {
        if (entry->fts_level > 0 && *entry->fts_name == '.')
            fts_set(tree, entry, FTS_SKIP);
        else if (entry->fts_info == FTS_D ? holds_adapter(entry->fts_path)
                                          : entry->fts_info == FTS_DNR)
            add_finding(out, top, prefix, entry);
    }
    fts_close(tree);
    return true;
}

bool discover_adapters(const char *top, const char *prefix, struct findings *out, struct error *err)
{
    *out = (struct findings){0};
    char *absolute = realpath(top, NULL);
    bool ok = absolute ? walk(absolute, prefix, out, err) : fail_errno(err, "%s", top);
    free(absolute);
    if (ok && !out->count)
        return fail(err, ERR_NOT_FOUND, "there is no adapter_config.json in or below %s", top);
    if (ok)
        qsort(out->items, out->count, sizeof *out->items, by_name_then_step);
    return ok;
}

void findings_free(struct findings *findings)
{
    for (size_t i = 0; i < findings->count; i++) {
        free(findings->items[i].name);
        free(findings->items[i].folder);
        free(findings->items[i].problem);
    }
    free(findings->items);
}
