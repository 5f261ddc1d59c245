/* A call's signature: all that its members must agree on, in the 64 bits that go with each of its
 * messages. Its fields hold small roots and counts exactly, and hashes of the rest. What is sent is
 * those fields XOR the team's chain, a 64-bit hash of all earlier calls. So members that differed
 * in a call in which they did not hear from each other find that out in the next where they do. */
#pragma once

#include "coll/team/call.h"

/* Sets the signature's fields, the digest and the options. */
void signature_make(struct call *call);
enum coll_kind signature_kind(struct signature signature);
/* The message for our signature and another that `rank` sent. It names the first field that
 * differs. */
void signature_explain(char text[CAUSE_MAX], const weft_team *team, struct signature signature,
                       int rank, uint64_t sent);
