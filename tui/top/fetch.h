/* fetch.h - carries the console's questions and actions to the daemon, and never waits for one.
 *
 * Questions go through libcurl's multi interface, one at a time for each source, twice a second or
 * as soon as they change. An action has a thread of its own, because it may upload a folder.
 */
#pragma once

#include "tui/client/client.h"
#include "tui/top/console.h"

struct fetcher;

struct fetcher *fetcher_open(const struct address *address);

/* Hangs up on what is under way, which the daemon carries on with. */
void fetcher_close(struct fetcher *fetcher);

/* Sends what is due, and gives the console what has arrived. True when it should be drawn. */
bool fetcher_exchange(struct fetcher *fetcher, struct console *console);

/* Sleeps until there may be something to exchange, or one of the descriptors is readable. */
void fetcher_wait(struct fetcher *fetcher, const int *descriptors, unsigned count);
