#include "base/text/retention.h"

#include <fnmatch.h>
#include <string.h>

#include "base/text/name.h"

bool retention_check(const json_t *rules, bool as_change, struct error *err)
{
    if (!json_is_object(rules))
        return fail(err, ERR_INVALID, "expected names or globs with counts, as in {\"policy\": 3}");
    if (json_object_size(rules) > (size_t)(as_change ? 2 : 1) * MAX_RETENTION_RULES)
        return fail(err, ERR_INVALID, "there can be at most %d rules", MAX_RETENTION_RULES);
    const char *glob;
    json_t *value;
    json_object_foreach ((json_t *)rules, glob, value) {
        uint32_t count = 0;
        if (!name_check(glob, NULL, err))
            return false;
        if ((json_is_null(value) && !as_change) ||
            !json_read_count(rules, glob, 0, MAX_VERSION_NUMBER, &count, err))
            return fail(err, ERR_INVALID, "the count for '%s' must be a whole number; 0 keeps all",
                        glob);
    }
    return true;
}

json_t *retention_changed(const json_t *rules, const json_t *change)
{
    json_t *changed = rules ? json_deep_copy(rules) : json_object(), *value;
    const char *glob;
    json_object_foreach ((json_t *)change, glob, value)
        if (json_is_null(value))
            json_object_del(changed, glob);
        else
            json_put_count(changed, glob, (uint64_t)json_number_value(value));
    return changed;
}

uint32_t retention_of(const json_t *rules, const char *name, uint32_t fallback)
{
    json_t *value = json_object_get(rules, name);
    if (value)
        return (uint32_t)json_number_value(value);
    const char *glob;
    size_t longest = 0;
    uint32_t kept = fallback;
    json_object_foreach ((json_t *)rules, glob, value) {
        size_t length = strlen(glob);
        uint32_t count = (uint32_t)json_number_value(value);
        bool keeps_more = kept && (!count || count > kept);
        if ((length > longest || (length == longest && keeps_more)) &&
            fnmatch(glob, name, 0) == 0) {
            longest = length;
            kept = count;
        }
    }
    return kept;
}
