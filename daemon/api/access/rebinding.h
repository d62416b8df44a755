/* rebinding.h - recognizes a web page that reaches a loopback port by DNS rebinding.
 *
 * The page's owner makes its name resolve to 127.0.0.1, and the browser then takes lorad for the
 * page's own origin. The one header that shows it is Host, which a page cannot set.
 */
#pragma once

#include <stdbool.h>

/* Whether a Host header has the port that `socket` is bound to, and a name that a stranger could
 * own. With another port it is a proxy's, and the name in `listen`, HOST:PORT, is the operator's.
 */
bool host_may_be_rebound(const char *host, int socket, const char *listen);
