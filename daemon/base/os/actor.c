#include "base/os/actor.h"

#include <pwd.h>
#include <stdarg.h>
#include <stdio.h>

#include "base/memory.h"

static _Thread_local struct actor current;

struct actor actor_named(const char *format, ...)
{
    struct actor actor = {0};
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(actor.name, sizeof actor.name, format, arguments);
    va_end(arguments);
    return actor;
}

struct actor actor_current(void)
{
    return current;
}

struct actor actor_set(struct actor actor)
{
    struct actor before = current;
    current = actor;
    return before;
}

char *actor_text(struct actor actor)
{
    if (!actor.is_user)
        return xstrdup(*actor.name ? actor.name : "lorad");
    struct passwd entry, *found = NULL;
    char strings[4096];
    getpwuid_r(actor.user, &entry, strings, sizeof strings, &found);
    return found ? xasprintf("user %s", found->pw_name) : xasprintf("user %u", actor.user);
}
