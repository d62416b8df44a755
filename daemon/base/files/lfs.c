#include "base/files/lfs.h"

#include <string.h>

bool lfs_check_not_pointer(const void *bytes, size_t size_bytes, const char *name,
                           struct error *err)
{
    static const char start[] = "version https://git-lfs";
    if (size_bytes < strlen(start) || memcmp(bytes, start, strlen(start)) != 0)
        return true;
    return fail(
        err, ERR_INVALID,
        "%s is a Git LFS pointer, not the file itself: run `git lfs pull` in its repository", name);
}
