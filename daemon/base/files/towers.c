#include "base/files/towers.h"

#include "base/memory.h"
#include "base/text/cstring.h"

static const char *const towers[] = {
    "visual.",      "vision_tower.", "multi_modal_projector.", "embed_vision.", "audio_tower.",
    "embed_audio.", "mtp.",          "vision_embedder.",
};

bool is_tower_tensor(const char *name)
{
    const char *inner = text_after(name, "model.");
    for (size_t i = 0; i < COUNT_OF(towers); i++)
        if (text_starts_with(inner ? inner : name, towers[i]))
            return true;
    return false;
}
