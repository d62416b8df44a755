#include "base/home.h"

#include <pwd.h>
#include <unistd.h>

#include "base/cstring.h"
#include "base/environment.h"
#include "base/file.h"
#include "base/memory.h"

char *expand_home(const char *path)
{
    if (!text_starts_with(path, "~/"))
        return xstrdup(path);
    const char *home = variable("HOME");
    struct passwd account, *found = NULL;
    char strings[4096];
    if (!home && getpwuid_r(geteuid(), &account, strings, sizeof strings, &found) == 0 && found)
        home = found->pw_dir;
    return path_join(home ? home : "/", path + 2);
}
