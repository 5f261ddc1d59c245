/* Weft: messages, remote memory and collectives for HPC and AI. Programs include this file. */
#ifndef WEFT_WEFT_H
#define WEFT_WEFT_H

#include <weft/core.h>
#include <weft/data.h>
#include <weft/join.h>
#include <weft/listen.h>
#include <weft/message.h>
#include <weft/rma.h>
#include <weft/team.h>

#endif
