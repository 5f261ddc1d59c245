/* The real net: a worker's endpoint at the service thread, and its self, shm and tcp links. */
#pragma once

#include "base/settings.h"
#include "transport/link.h"

struct service;

weft_status host_open(struct service *service, const struct settings *settings, struct net **net);
