/* Links between two made-up hosts: one idle, one with data in flight, one with a full window. */
#pragma once

/* With this WEFT_KEEPALIVE, drops every packet. Both ends of each link must report it in time. */
void outage_of_network(unsigned keepalive_seconds);
/* Stops the receivers for more than twice that long. No link may fail, and no data be lost. */
void outage_of_processes(unsigned keepalive_seconds);
