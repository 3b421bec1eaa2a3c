//! [`Group`]: the rounds of one scope. In each, every rank posts to every other and hears from all.
//!
//! A rank posts round `n + 1` only when it has heard all of round `n` and read all that it will of
//! it. So no rank is two rounds ahead of another, and two places for posts and rows are enough. A
//! rank that gives up in a round hears the rest of it before its next one.
//!
//! A rank that maps our board reads its post there. Any other gets it as a notification.

mod address;
mod board;
mod member;
mod roster;
mod waiting;

use std::sync::Arc;
use std::time::Duration;

use board::{Board, News};
pub(crate) use member::open;
use member::{Member, Message};
use roster::Node;
pub(crate) use roster::Roster;
use tensorweir_memory::{Device, Error, ErrorKind, Event, Result};
use tensorweir_transfer::{Engine, Path, Region, RegionOptions, Tensor, Transfer};
use waiting::Awaited;

use crate::patience::{Patience, blame};

/// How long a close waits for ranks that are in the middle of reading. One that takes longer is
/// stopped, and gets an error when it goes on.
const LINGER: Duration = Duration::from_secs(10);
/// The most of a parcel that goes into a notification, where it saves a round trip.
const MAX_ENCLOSED_BYTES: usize = 128 << 10;
/// The same for all of a round's parcels of one kind to one rank, to leave room in its inbox.
const MAX_ENCLOSED_TOTAL_BYTES: usize = 2 << 20;

pub(crate) struct Group {
    roster: Roster,
    board: Board,
    region: Region,
    /// Why we have left the group, if a rank that may be alive could not be notified.
    broken: Option<Error>,
    /// By rank. This rank's entry is not used.
    members: Vec<Member>,
    /// Notifications that are not known to have arrived, with their ranks.
    unsettled: Vec<(usize, Transfer)>,
    has_met: bool,
    /// The last round that we have posted, and the last that we have heard all of.
    posted: u64,
    heard: u64,
    /// How notifications last travelled to each rank.
    paths: Vec<Option<Path>>,
    node: Arc<Node>,
}

impl Group {
    /// Says hello to the other ranks, if there are any, and waits for nothing.
    pub(crate) fn new(roster: &Roster) -> Result<Option<Self>> {
        let Some((node, doors)) = roster.reach.clone() else { return Ok(None) };
        let board = Board::new(roster.scope, doors.len())?;
        let options = RegionOptions::read_only("expert scope");
        let region = node.engine.register(Tensor::from(board.memory().clone()), options)?;
        let handle = region.handle().to_bytes();
        let mut group = Self {
            roster: roster.clone(),
            board,
            region,
            broken: None,
            members: doors.iter().cloned().map(Member::new).collect(),
            unsettled: Vec::new(),
            has_met: false,
            posted: 0,
            heard: 0,
            paths: vec![None; doors.len()],
            node,
        };
        group.others().for_each(|rank| group.send(rank, Message::Hello, &handle));
        Ok(Some(group))
    }

    pub(crate) fn engine(&self) -> &Engine {
        &self.node.engine
    }

    fn others(&self) -> impl Iterator<Item = usize> + Clone + use<> {
        let own = self.roster.rank;
        (0..self.members.len()).filter(move |&rank| rank != own)
    }

    fn send(&mut self, rank: usize, message: Message, rest: &[u8]) {
        let room = Vec::with_capacity(rest.len() + 32);
        let mut bytes = postcard::to_extend(&(self.roster.rank, message), room).expect("it grows");
        bytes.extend_from_slice(rest);
        let (channel, member) = (self.roster.channel(rank), &self.members[rank]);
        if member.lost.is_none() {
            match self.node.engine.channel(channel).notify(&member.handle, &bytes) {
                Ok(transfer) => self.unsettled.push((rank, transfer)),
                Err(cause) => self.fail_to_notify(rank, cause),
            }
        }
    }

    /// Unless the rank is gone, it would wait for that notification. So we leave, which all notice.
    fn fail_to_notify(&mut self, rank: usize, cause: Error) {
        if !matches!(cause.kind(), ErrorKind::PeerLost | ErrorKind::Access) {
            self.broken.get_or_insert_with(|| blame(&self.roster.names[rank], &cause));
            // Only a writer can make this fail, and the region is read-only.
            let _ = self.region.close();
        }
        self.members[rank].lose(cause);
    }

    fn check_unbroken(&self) -> Result<()> {
        self.broken.clone().map_or(Ok(()), Err)
    }

    /// Takes the notifications that have come, after waiting up to this long for the first.
    fn receive(&mut self, most: Duration) -> Result<()> {
        let channel = self.node.engine.channel(self.roster.channel(self.roster.rank));
        for note in channel.notifications(most)? {
            if let Ok(((rank, message), rest)) = postcard::take_from_bytes(&note.payload)
                && let Some(member) = self.members.get_mut::<usize>(rank)
            {
                member.handle_message(message, rest.to_vec());
            }
        }
        Ok(())
    }

    /// Waits until a round may be posted. After an error, it may be called again.
    pub(crate) fn prepare(&mut self, patience: &mut Patience<'_>) -> Result<()> {
        self.check_unbroken()?;
        if !self.has_met {
            self.wait(Awaited::Hello, patience)?;
            self.others().try_for_each(|rank| self.answer(rank, patience))?;
            self.wait(Awaited::Ready, patience)?;
            self.settle(patience)?;
            self.has_met = true;
        }
        if self.heard < self.posted {
            self.wait(Awaited::Post(self.posted), patience)?;
            self.heard = self.posted;
        }
        Ok(())
    }

    fn answer(&mut self, rank: usize, patience: &Patience<'_>) -> Result<()> {
        let (Roster { scope, names, .. }, member) = (&self.roster, &mut self.members[rank]);
        if !member.was_answered {
            let board = (&member.handle, &*names[rank]);
            let view = open(&self.node.engine, board, Some(Device::Cpu), patience)?;
            member.mapped = view.and_then(|view| {
                Some((Board::at(view.memories().first()?.clone(), *scope, names.len())?, view))
            });
            member.was_answered = true;
            let reads_board = member.mapped.is_some();
            self.send(rank, Message::Ready { reads_board }, &[]);
        }
        Ok(())
    }

    /// Whether a rank reads our posts in our memory.
    pub(crate) fn is_near(&self, rank: usize) -> bool {
        self.members[rank].reads_board == Some(true)
    }

    /// Whether we and a rank map each other's boards. Only then may a kernel read its shelves in
    /// place, since only boards say when that kernel is done and whether the rows still stood.
    pub(crate) fn shares_boards(&self, rank: usize) -> bool {
        self.is_near(rank) && self.members[rank].mapped.is_some()
    }

    /// The longest parcel that a post to a rank may enclose.
    pub(crate) fn room_bytes(&self, rank: usize) -> usize {
        match self.is_near(rank) {
            true => board::MAX_POST_BYTES / 4,
            false => MAX_ENCLOSED_BYTES.min(MAX_ENCLOSED_TOTAL_BYTES / self.members.len()),
        }
    }

    /// How posts travel between us and a rank.
    pub(crate) fn path(&self, rank: usize) -> Option<Path> {
        self.paths[rank]
    }

    /// Starts the next round. `post` has a rank's post, and says whether it points to our buffer.
    pub(crate) fn post<'p>(&mut self, post: impl Fn(usize) -> (&'p [u8], bool)) {
        self.posted += 1;
        let round = self.posted;
        for rank in self.others() {
            let (bytes, wants_receipt) = post(rank);
            if self.is_near(rank) {
                self.board.post(rank, round, bytes);
            } else {
                self.send(rank, Message::Post { round, wants_receipt }, bytes);
            }
            if wants_receipt || self.is_near(rank) {
                self.members[rank].owes[round as usize % 2] = round;
            }
        }
        if self.others().any(|rank| self.is_near(rank)) {
            self.board.ring(News::Posted);
        }
    }

    /// Every rank's post of this round; nothing for this rank.
    pub(crate) fn hear(&mut self, patience: &mut Patience<'_>) -> Result<Vec<Vec<u8>>> {
        self.prepare(patience)?;
        let (own, round) = (self.roster.rank, self.posted);
        let take = |(rank, member): (usize, &mut Member)| match &member.mapped {
            Some((board, _)) => {
                board.read(own, round).ok_or_else(|| left(&self.roster.names[rank]))
            }
            None => Ok(std::mem::take(&mut member.posts[round as usize % 2].bytes)),
        };
        self.members.iter_mut().enumerate().map(take).collect()
    }

    /// Fails if a rank has freed what we have read of this round in its memory.
    pub(crate) fn check_read(&self) -> Result<()> {
        let stands = |(board, _): &(Board, _)| board.still_stands(self.roster.rank, self.posted);
        let gone = self.others().find(|&rank| !self.members[rank].mapped.iter().all(stands));
        gone.map_or(Ok(()), |rank| Err(left(&self.roster.names[rank])))
    }

    /// Tells the ranks that wait for it that their engines have nothing more to do for this round.
    pub(crate) fn send_receipts(&mut self) {
        let round = self.posted;
        for rank in self.others() {
            let post = &self.members[rank].posts[round as usize % 2];
            if !self.is_near(rank) && (post.round != round || post.wants_receipt) {
                self.send(rank, Message::Receipt { round }, &[]);
            }
        }
    }

    /// Tells the ranks that map our board that we have read all of this round, once `read` passes.
    pub(crate) fn finish(&self, read: &Event) {
        let (board, round) = (self.board.clone(), self.posted);
        let finish = move |_| board.finish(round);
        match read.poll() {
            Some(outcome) => finish(outcome),
            None => Event::after_all(vec![read.clone()], finish),
        }
    }

    /// Waits until these ranks have read this round, so that this process is free to exit.
    pub(crate) fn see_off(&mut self, ranks: &[usize], patience: &mut Patience<'_>) -> Result<()> {
        self.wait_for(ranks.iter().copied(), Awaited::Receipt(self.posted), patience)
    }

    /// Waits until our notifications have arrived. A rank that cannot get one is lost.
    pub(crate) fn settle(&mut self, patience: &mut Patience<'_>) -> Result<()> {
        while let Some((rank, transfer)) = self.unsettled.pop() {
            if let Err(cause) = self.deliver(&transfer, rank, patience) {
                self.unsettled.push((rank, transfer));
                return Err(cause);
            }
            self.conclude(rank, &transfer);
        }
        self.check_unbroken()
    }

    /// Learns from a notification that is over how the rank is reached, or that it is not.
    fn conclude(&mut self, rank: usize, transfer: &Transfer) {
        match transfer.wait() {
            Ok(()) => self.paths[rank] = transfer.path(),
            Err(cause) => self.fail_to_notify(rank, cause),
        }
    }

    /// Makes ready for memory to be freed that the posts of these rounds point to.
    pub(crate) fn release(&mut self, rounds: [u64; 2]) {
        // Every rank has read the rounds before the last that we heard, and we gave up on any later.
        let round = self.heard;
        if round > 0 && rounds.contains(&round) {
            let owes = |&rank: &usize| self.members[rank].owes[round as usize % 2] == round;
            let readers: Vec<_> = self.others().filter(owes).collect();
            let patience = &mut Patience::for_closing(LINGER);
            let _ = self.wait_for(readers.into_iter(), Awaited::Receipt(round), patience);
        }
        rounds.into_iter().for_each(|round| self.board.withdraw(round));
    }
}

fn left(rank: &str) -> Error {
    blame(rank, &Error::new(ErrorKind::Access, ""))
}

impl Drop for Group {
    fn drop(&mut self) {
        self.release([self.heard; 2]);
        if self.settle(&mut Patience::for_closing(LINGER)).is_err() {
            self.unsettled.iter().for_each(|(_, transfer)| transfer.cancel());
        }
        self.board.take_down();
        self.node.retire(self.roster.channel(self.roster.rank));
    }
}
