#include "control/requests.h"

#include "control/canaries/watch.h"
#include "control/reports/traffic.h"
#include "control/state.h"

struct jobs *control_hub_jobs(struct control *control)
{
    return control->stopping ? NULL : control->lanes[LANE_AUTO_IMPORT];
}

bool control_was_over_ceiling(const struct control *control, const struct selection *selection,
                              const struct error *err)
{
    /* After control_stop the replicas may be gone. */
    if (!err || err->code != ERR_TOO_LARGE || selection->count == 0 || control->stopping)
        return false;
    struct memory_status memory = replicas_largest_pool(control->tiers.replicas);
    for (uint32_t i = 0; i < selection->count; i++)
        if (!version_has_room(&control->tiers, selection->terms[i].content, &memory))
            return true;
    return false;
}

void control_note_request(struct control *control, const struct finished_request *request,
                          const struct selection *selection)
{
    traffic_note(control->traffic, request, selection);
}

void control_note_draw(struct control *control, const struct draw *draw,
                       const struct observation *observation)
{
    watch_note(control->watch, draw, observation);
}
