#include "base/files/home.h"

#include <pwd.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/buffer.h"
#include "base/files/file.h"
#include "base/memory.h"
#include "base/os/environment.h"
#include "base/text/cstring.h"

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

char *expand_path(const char *path)
{
    static const char letters[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_";
    struct buffer out = {0};
    for (const char *at = path; *at;) {
        size_t braces = at[0] == '$' && at[1] == '{';
        size_t length = *at == '$' ? strspn(at + 1 + braces, letters) : 0;
        char *name = xmemdup(at + 1 + braces, length);
        const char *value = length && (!braces || at[2 + length] == '}') ? getenv(name) : NULL;
        free(name);
        if (value) {
            buffer_append_text(&out, value);
            at += 1 + length + 2 * braces;
        } else {
            buffer_append_byte(&out, *at++);
        }
    }
    char *expanded = expand_home(buffer_text(&out));
    buffer_free(&out);
    return expanded;
}
