//! Starting a plan: once its tensors are ready, each leg goes to its owner's connection.

use std::sync::Arc;

use tensorweir_memory::wait::Step;
use tensorweir_memory::{Device, Error, ErrorKind, Event, Result, device};

use super::{Core, Engine};
use crate::flight::{Flight, Leg, Note};
use crate::plan::Plan;
use crate::tensor::Source;
use crate::{Handle, Transfer};

impl Engine {
    pub(super) fn start(&self, plan: Plan, note: Option<Note>) -> Result<Transfer> {
        let core = self.core()?;
        plan.segments.iter().filter_map(|segment| segment.device).try_for_each(Device::warm_up)?;
        let starting = Flight::new(plan, note, &core.load)?;
        let flight = starting.flight.clone();
        let segments = || flight.legs().filter_map(|leg| Some((leg.segment()?, leg)));
        let ready = core.peers.check_open().and_then(|()| {
            segments().try_for_each(|(segment, _)| match &segment.local.source {
                Source::Region(region) => region.add_user(&flight),
                _ => Ok(()),
            })
        });
        if ready.is_ok() {
            let events: Vec<_> =
                segments().flat_map(|(segment, _)| segment.local.after.clone()).collect();
            match Event::poll_all(&events) {
                Some(outcome) => route_all(core, &flight, outcome),
                None => route_after(core.clone(), flight.clone(), events),
            }
        }
        starting.finish(ready.clone());
        flight.help_if_tiny();
        ready.map(|()| Transfer::new(flight))
    }
}

/// Starts every leg, or fails them. The caller must have a hold.
fn route_all(core: &Arc<Core>, flight: &Arc<Flight>, start: Result<()>) {
    for leg in flight.legs() {
        match (&start, leg.segment().map(|segment| segment.handle.clone())) {
            (Ok(()), Some(handle)) => route(core, &leg, &handle),
            (Err(error), _) => leg.fail(error),
            (_, None) => {}
        }
    }
}

/// Starts a flight when these events have passed. They are awaited here and not on a device's stream,
/// where they would hold up other transfers and could not be cancelled.
fn route_after(core: Arc<Core>, flight: Arc<Flight>, events: Vec<Event>) {
    device::watch(move || {
        let closed = core.peers.check_open().err();
        let closed = closed.map(|_| Error::new(ErrorKind::Cancelled, "the engine was closed"));
        let ended = flight.stopped().cloned().or(closed);
        let Some(start) = ended.map(Err).or_else(|| Event::poll_all(&events)) else {
            return Step::Idle;
        };
        if let Some(hold) = flight.legs().find_map(|leg| leg.hold()) {
            route_all(&core, &flight, start);
            hold.finish(Ok(()));
        }
        Step::Done
    });
}

/// Gives a leg to its owner's connection. One that turns out to have just closed is replaced.
fn route(core: &Arc<Core>, leg: &Leg, handle: &Handle) {
    for is_last_try in [false, true] {
        let link = match core.peers.link_to(core, handle) {
            Ok(link) => link,
            Err(error) => return leg.fail(&error),
        };
        if link.route(leg, handle) {
            return leg.flight.add_recipient(&link, None);
        }
        if let Some(error) = link.closed().filter(|_| is_last_try) {
            leg.fail(error);
        }
    }
}
