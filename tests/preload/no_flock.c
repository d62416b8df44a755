/* no_flock.c - preloaded, it makes flock succeed for everyone, as on Lustre; or, with FLOCK_ERRNO
 * set, fail with that number. */
#include <errno.h>
#include <stdlib.h>
#include <sys/file.h>

int flock(int fd, int operation)
{
    (void)fd, (void)operation;
    const char *number = getenv("FLOCK_ERRNO");
    errno = number ? (int)strtol(number, NULL, 10) : 0;
    return number ? -1 : 0;
}
