#include "api/access/rebinding.h"

#include <arpa/inet.h>
#include <stdlib.h>
#include <string.h>

#include "api/http/sockets.h"
#include "base/memory.h"

#define HTTP_PORT "80"

/* Nobody can register a name below these. */
static const char *const private_domains[] = {".localhost", ".local", ".internal"};

static bool could_be_registered(const char *name)
{
    struct in_addr address;
    const char *domain = strrchr(name, '.');
    if (!domain || inet_pton(AF_INET, name, &address) == 1)
        return false;
    for (size_t i = 0; i < COUNT_OF(private_domains); i++)
        if (strcasecmp(domain, private_domains[i]) == 0)
            return false;
    return true;
}

bool host_may_be_rebound(const char *host, int socket, const char *listen)
{
    if (*host == '[') /* an IPv6 address */
        return false;
    size_t length = strcspn(host, ":");
    bool is_listened_on = strncasecmp(host, listen, length) == 0 && listen[length] == ':';
    char *name = xmemdup(host, length);
    bool is_foreign = !is_listened_on && could_be_registered(name);
    free(name);
    if (!is_foreign)
        return false;

    char *bound = socket_address(socket);
    bool is_direct =
        strcmp(host[length] ? host + length + 1 : HTTP_PORT, strrchr(bound, ':') + 1) == 0;
    free(bound);
    return is_direct;
}
