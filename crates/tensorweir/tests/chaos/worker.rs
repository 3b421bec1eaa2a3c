//! A process that does as it is told, with a thread for each line, and reports what it sees.

use std::collections::HashMap;
use std::os::fd::AsFd;
use std::os::unix::net::UnixListener;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Condvar, Mutex};
use std::thread;
use std::time::Duration;

use tensorweir::experts::{Exchange, Geometry, Routed, Scope, ScopeOptions};
use tensorweir::residency::{self, Cache, Task};
use tensorweir::{
    Blocks, DType, Engine, EngineOptions, Error, ErrorKind, Grant, Handle, Memory, Op, Path,
    Region, RegionOptions, Resource, Result, Spans, Tensor, Transfer,
};

use crate::history::{ADDRESSES, Accounts, Cause, Counts, Failure, Look, Outcome, Seat, now};
use crate::script::{
    Batch, Bytes, Chores, Ending, Layout, Line, Order, Pick, Request, Shape, Share, noise,
};

const NOTIFICATION_PATIENCE: Duration = Duration::from_secs(20);

struct Worker {
    options: EngineOptions,
    engine: Engine,
    cache: Cache,
    desk: Mutex<Desk>,
    notified: Condvar,
    is_exiting: AtomicBool,
}

#[derive(Default)]
struct Desk {
    shared: HashMap<u64, Shared>,
    strays: Vec<(u64, u32)>,
}

struct Shared {
    buffer: Buffer,
    is_dropped: bool,
    looks: Vec<Look>,
    arrived: Vec<u32>,
}

impl Shared {
    fn look(&mut self, cause: Cause) {
        let (at, seen) = (now(), self.buffer.refill());
        self.looks.push(Look { cause, at, seen: Some(seen).filter(|_| !self.is_dropped) });
    }
}

struct Buffer {
    layout: Layout,
    memory: Memory,
    refills: u32,
}

impl Buffer {
    fn new(layout: Layout) -> Self {
        let contents = layout.contents(0);
        let memory = if layout.is_pooled {
            let tensor = Tensor::empty([contents.len()], DType::U8, "chaos").unwrap();
            tensor.memory().write(0, &contents);
            tensor.memory().clone()
        } else {
            contents.into()
        };
        Self { layout, memory, refills: 0 }
    }

    fn tensors(&self) -> Vec<Tensor> {
        let starts = (0..self.layout.tensors).map(|tensor| self.layout.start(tensor));
        starts.map(|at| self.memory.slice(at..at + self.layout.len_bytes).unwrap().into()).collect()
    }

    /// Returns what it held.
    fn refill(&mut self) -> Bytes {
        self.refills += 1;
        let (next, held) = (self.layout.contents(self.refills), self.memory.to_vec());
        self.memory.write(0, &next);
        Bytes(held)
    }

    fn is_intact(&self) -> bool {
        self.memory.to_vec() == self.layout.contents(self.refills)
    }

    /// Other bytes, which would get its memory if nothing held that.
    fn replace(self) -> Self {
        let layout = Layout { seed: !self.layout.seed, ..self.layout };
        drop(self);
        Self::new(layout)
    }
}

pub fn run(seat: &Seat) {
    let listener = UnixListener::from(std::io::stdin().as_fd().try_clone_to_owned().unwrap());
    tensorweir::configure([("tcp_streams", "2"), ("pool_keep_ms", "300")]).unwrap();
    let options = EngineOptions {
        host: Some(ADDRESSES[seat.host].into()),
        transports: if seat.is_tcp_only { vec![Path::Tcp] } else { vec![Path::Shm, Path::Tcp] },
        timeout: Duration::from_secs_f64(seat.timeout_s),
        ..EngineOptions::default()
    };
    let mut cache = residency::Options::new(512 << 10);
    (cache.spill_dir, cache.poisons) = (Some(env!("CARGO_TARGET_TMPDIR").into()), true);
    let worker = &Worker {
        engine: Engine::with_options(EngineOptions { port: seat.port, ..options.clone() }).unwrap(),
        options,
        cache: Cache::new(cache).unwrap(),
        desk: Mutex::default(),
        notified: Condvar::new(),
        is_exiting: false.into(),
    };
    thread::scope(|threads| {
        threads.spawn(|| worker.take_notifications());
        for line in listener.incoming() {
            let line = Line(line.unwrap());
            threads.spawn(move || {
                let (mut episode, line) = (Episode { worker, state: State::default() }, line);
                while let Ok(request) = line.receive() {
                    if let Err(error) = episode.serve(request, &line) {
                        return assert!(worker.is_exiting.load(SeqCst), "{error}");
                    }
                }
            });
        }
    });
}

impl Worker {
    fn take_notifications(&self) {
        while let Ok(notifications) = self.engine.notifications(None) {
            let mut desk = self.desk.lock().unwrap();
            for notification in notifications {
                let (deal, number) = postcard::from_bytes(&notification.payload).unwrap();
                let Some(shared) = desk.shared.get_mut(&deal) else {
                    desk.strays.push((deal, number));
                    continue;
                };
                shared.arrived.push(number);
                if number == 0 {
                    shared.look(Cause::Notified);
                }
            }
            self.notified.notify_all();
        }
    }

    fn spill(&self, Chores { blocks, copies }: Chores) -> Result<Vec<Bytes>> {
        let put = |(seed, len_bytes)| self.cache.put(&noise(seed, len_bytes).into(), None);
        let blocks = blocks.into_iter().map(put).collect::<Result<Vec<_>>>()?;
        let tasks = copies.into_iter().map(|([from, to], len_bytes)| {
            Task::new((from.1, to.1, len_bytes)).read(&blocks[from.0]).write(&blocks[to.0])
        });
        self.cache.run(tasks, None, |(from, to, len_bytes), lease| {
            lease[1].write(to, &lease[0].slice(from..from + len_bytes).unwrap().to_vec());
        })?;
        blocks.iter().map(|block| self.cache.to_vec(block).map(Bytes)).collect()
    }

    fn account(&self) -> Result<Accounts> {
        tensorweir::trim();
        let mut ledger = Counts::new();
        for row in tensorweir::usage()?.rows {
            *ledger.entry(format!("{:?}", row.resource)).or_default() += row.used;
            ledger.extend(row.holders.into_iter().filter(|_| row.resource == Resource::PoolBytes));
        }
        let strays = std::mem::take(&mut self.desk.lock().unwrap().strays);
        Ok(Accounts { ledger, spilled_bytes: self.cache.stats()?.bytes_out, strays })
    }
}

fn outcome(from: f64, result: Result<Vec<Bytes>>) -> Outcome {
    let failure = result.as_ref().err().map(|error| Failure {
        kind: format!("{:?}", error.kind()),
        may_still_land: error.may_still_land(),
        message: error.to_string(),
    });
    Outcome { from, to: now(), failure, paths: Vec::new(), bytes: result.unwrap_or_default() }
}

fn end(from: f64, transfer: Result<Transfer>, ending: Ending) -> Outcome {
    let ended = transfer.as_ref().map_err(Error::clone).and_then(|transfer| match ending {
        Ending::Wait => transfer.wait(),
        Ending::TimeOutAfter(time_s) => transfer.wait_timeout(Duration::from_secs_f64(time_s)),
        Ending::CancelAfter(time_s) => {
            thread::sleep(Duration::from_secs_f64(time_s));
            transfer.cancel();
            assert!(transfer.is_done());
            transfer.wait()
        }
    });
    let paths = transfer.iter().flat_map(Transfer::paths).map(|it| Some(it.to_string())).collect();
    Outcome { paths, ..outcome(from, ended.map(|()| Vec::new())) }
}

fn payload(deal: u64, number: u32) -> Vec<u8> {
    postcard::to_stdvec(&(deal, number)).unwrap()
}

fn tensor<const N: usize>(values: Vec<[u8; N]>, width: usize, dtype: DType) -> Result<Tensor> {
    let shape = [values.len() / width, width];
    Tensor::new(values.into_flattened().into(), shape, dtype)
}

struct Episode<'a> {
    worker: &'a Worker,
    state: State,
}

#[derive(Default)]
struct State {
    deal: u64,
    region: Option<(Region, Option<Grant>)>,
    canaries: Vec<Buffer>,
    has_spoilt_a_source: bool,
    rank: Option<(usize, Shape, Exchange)>,
    routed: Option<Routed>,
}

impl Drop for Episode<'_> {
    fn drop(&mut self) {
        // A deal is abandoned if its other owner dies before it begins.
        if self.state.region.is_some() {
            self.worker.desk.lock().unwrap().shared.remove(&self.state.deal);
        }
    }
}

impl Episode<'_> {
    fn serve(&mut self, request: Request, line: &Line) -> Result<()> {
        let Worker { engine, desk, notified, .. } = self.worker;
        let sent = match request {
            Request::Share { deal, share } => line.send(&self.share(deal, share)?),
            Request::Transfer { deal, handles, order } => {
                line.send(&self.transfer(deal, &handles, order, line)?)
            }
            Request::Notify { deal, handle, count } => {
                let handle = Handle::from_bytes(&handle.0)?;
                let start = |number| (now(), engine.notify(&handle, &payload(deal, number)));
                let started: Vec<_> = (1..=count).map(start).collect();
                let ended = started.into_iter().map(|(from, it)| end(from, it, Ending::Wait));
                line.send(&ended.collect::<Vec<_>>())
            }
            Request::Look => line.send(&self.look(Cause::Asked)),
            Request::Close => {
                let (region, grant) = self.state.region.as_ref().unwrap();
                let mut tries: Vec<Outcome> = Vec::new();
                while tries.last().is_none_or(|last| last.failure.is_some()) {
                    let from = now();
                    let closed = grant.as_ref().map_or_else(|| region.close(), Grant::close);
                    tries.push(outcome(from, closed.map(|()| Vec::new())));
                }
                line.send(&self.look(Cause::Closed(tries)))
            }
            Request::Finish { awaited } => {
                let (deal, desk) = (self.state.deal, desk.lock().unwrap());
                let waited = notified.wait_timeout_while(desk, NOTIFICATION_PATIENCE, |desk| {
                    !awaited.iter().all(|number| desk.shared[&deal].arrived.contains(number))
                });
                let mut shared = waited.unwrap().0.shared.remove(&deal).unwrap();
                shared.look(Cause::Asked);
                line.send(&(shared.looks, shared.arrived))
            }
            Request::Release => {
                let State { canaries, has_spoilt_a_source, .. } = &self.state;
                line.send(&(!has_spoilt_a_source && canaries.iter().all(Buffer::is_intact)))
            }
            Request::Join(shape) => {
                let mut gathered_at = 0.0;
                let joined = self.join(shape, line, &mut gathered_at);
                let ended = outcome(gathered_at, joined.map(|()| Vec::new()));
                line.send(&Err::<Bytes, _>(ended))
            }
            Request::Dispatch(batch) => self.call(line, |state| state.dispatch(batch)),
            Request::Combine => self.call(line, State::combine),
            Request::Spill(chores) => line.send(&outcome(now(), self.worker.spill(chores))),
            Request::Account => line.send(&self.worker.account()?),
            Request::Exit => {
                self.worker.is_exiting.store(true, SeqCst);
                // Only a stopped writer may make this fail.
                engine.close().unwrap_or_else(|it| assert_eq!(it.kind(), ErrorKind::PeerSilent));
                std::process::exit(0)
            }
        };
        sent.map_err(|cause| Error::system("reply", cause))
    }

    fn share(&mut self, deal: u64, share: Share) -> Result<Bytes> {
        let buffer = Buffer::new(share.layout);
        let writable = share.is_writable || share.is_granted;
        let options = RegionOptions { writable, name: format!("deal {deal}") };
        let region = self.worker.engine.register(buffer.tensors(), options)?;
        let grant = share.is_granted.then(|| region.grant(share.is_writable)).transpose()?;
        let handle = grant.as_ref().map_or(region.handle(), Grant::handle).to_bytes();
        let buffer = if share.drops { buffer.replace() } else { buffer };
        let shared = Shared { buffer, is_dropped: share.drops, looks: vec![], arrived: vec![] };
        self.worker.desk.lock().unwrap().shared.insert(deal, shared);
        (self.state.deal, self.state.region) = (deal, Some((region, grant)));
        Ok(Bytes(handle))
    }

    fn look(&self, cause: Cause) -> Vec<Look> {
        let mut desk = self.worker.desk.lock().unwrap();
        let shared = desk.shared.get_mut(&self.state.deal).unwrap();
        shared.look(cause);
        std::mem::take(&mut shared.looks)
    }

    fn transfer(
        &mut self,
        id: u64,
        handles: &[Bytes],
        order: Order,
        line: &Line,
    ) -> Result<Outcome> {
        let (mut locals, mut ops) = (Vec::new(), Vec::new());
        for (handle, op) in handles.iter().zip(order.ops) {
            let (handle, local) = (Handle::from_bytes(&handle.0)?, Buffer::new(op.local));
            let whole = if op.writes { Op::write } else { Op::read }(&handle, local.tensors());
            locals.push((op.writes, local));
            ops.push(match op.pick {
                Pick::All => whole,
                Pick::Blocks { size, stride, offset, remote, local } => {
                    whole.select(Blocks::new(size, remote, local)?.remote_layout(stride, offset))
                }
                Pick::Spans { remote, local, lengths } => {
                    whole.select(Spans::new(remote, local, lengths)?)
                }
            });
        }
        line.send(&()).unwrap();
        let notify = order.notifies.then(|| payload(id, 0));
        let start = |ops| (now(), self.worker.engine.submit(ops, notify.as_deref()));
        let (mut started, mut first) = (start(ops.clone()), None);
        for _ in 0..order.repeats {
            let is_done = started.1.as_ref().is_ok_and(|transfer| transfer.wait().is_ok());
            let local = locals[0].1.memory.to_vec();
            if !is_done || *first.get_or_insert_with(|| local.clone()) != local {
                break;
            }
            started = start(ops.clone());
        }
        drop(ops);
        let keep = |(writes, local): (_, Buffer)| {
            (writes, if writes && order.drops { local.replace() } else { local })
        };
        let locals: Vec<_> = locals.into_iter().map(keep).collect();
        let mut outcome = end(started.0, started.1, order.ending);
        for (writes, mut local) in locals {
            let held = local.refill();
            self.state.has_spoilt_a_source |= writes && held.0 != local.layout.contents(0);
            outcome.bytes.push(if writes { Bytes::default() } else { held });
            self.state.canaries.push(local);
        }
        Ok(outcome)
    }

    fn join(&mut self, shape: Shape, line: &Line, gathered_at: &mut f64) -> Result<()> {
        let all_gather = |own: &[u8]| {
            let sent = line.send(&Ok::<_, Outcome>(Bytes(own.to_vec())));
            let all: Vec<Bytes> = sent.and_then(|()| line.receive()).unwrap();
            *gathered_at = now();
            // The director gathers nothing if a rank has died.
            Ok(all.into_iter().map(|bytes| bytes.0).collect())
        };
        let engine = self.worker.options.clone();
        let options = ScopeOptions { timeout: engine.timeout, engine, ..ScopeOptions::default() };
        let scope = Scope::new(all_gather, options)?;
        let geometry = Geometry::new(shape.experts, shape.top_k, shape.hidden, DType::F32);
        self.state.rank = Some((scope.rank(), shape, scope.exchange(geometry)?));
        Ok(())
    }

    fn call(
        &mut self,
        line: &Line,
        call: impl FnOnce(&mut State) -> Result<Vec<Bytes>>,
    ) -> std::io::Result<()> {
        line.send(&())?;
        let mut ended = outcome(now(), call(&mut self.state));
        let paths = self.state.routed.iter().flat_map(|routed| routed.route.paths());
        ended.paths = paths.map(|path| path.map(|it| it.to_string())).collect();
        if ended.failure.as_ref().is_some_and(|it| it.kind.starts_with("Peer")) {
            self.state.rank = None;
        }
        line.send(&ended)
    }
}

impl State {
    fn dispatch(&mut self, batch: Batch) -> Result<Vec<Bytes>> {
        let (_, shape, exchange) = self.rank.as_ref().unwrap();
        let (rows, slots) = (batch.rows(*shape), batch.slots(*shape));
        let rows = rows.into_iter().map(f32::to_ne_bytes).collect();
        let (ids, weights) =
            slots.iter().map(|it| (it.0.to_ne_bytes(), it.1.to_ne_bytes())).unzip();
        let Routed { tokens, route } = self.routed.insert(exchange.dispatch(
            &tensor(rows, shape.hidden, DType::F32)?,
            &tensor(ids, shape.top_k, DType::I64)?,
            &tensor(weights, shape.top_k, DType::F32)?,
        )?);
        let counts = route.counts().iter().flat_map(|count| count.to_ne_bytes()).collect();
        Ok(vec![Bytes(tokens.memory().to_vec()), Bytes(counts)])
    }

    fn combine(&mut self) -> Result<Vec<Bytes>> {
        let (rank, shape, exchange) = self.rank.as_ref().unwrap();
        let Routed { tokens, route } = self.routed.take().unwrap();
        let mut values = tokens.memory().to_vec().as_chunks().0.to_vec();
        let mut rest = &mut values[..];
        for (&count, factor) in route.counts().iter().zip(rank * route.counts().len() + 1..) {
            for value in rest.split_off_mut(..count as usize * shape.hidden).unwrap() {
                *value = (f32::from_ne_bytes(*value) * factor as f32).to_ne_bytes();
            }
        }
        let sums = exchange.combine(&tensor(values, shape.hidden, DType::F32)?, &route)?;
        Ok(vec![Bytes(sums.memory().to_vec())])
    }
}
