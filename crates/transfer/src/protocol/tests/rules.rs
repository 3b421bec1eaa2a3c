//! What a session refuses, and how it ends work.

use super::*;

#[test]
fn a_handle_with_another_key_or_other_rights_is_a_wrong_key() {
    let pair = Pair::new(&[8, 8], &[1000]);
    let grant = pair.region.grant(false).unwrap();
    let (list, part) = (*grant.handle().ticket(), *grant.handle().get(0).unwrap().ticket());
    let forge =
        |ticket| Handle::new(origin(), ticket, Arc::new(Layout::of(&pair.tensors).unwrap()));
    for ticket in [
        Ticket { key: [0; 32], ..list },
        Ticket { writable: true, ..list },
        Ticket { grant: pair.region.handle().ticket().grant, writable: true, ..list },
        Ticket { part: None, ..part },
        Ticket { part: Some(1), ..part },
        Ticket { part: Some(2), ..list },
    ] {
        assert_fails(pair.open(&forge(ticket)), ErrorKind::Access, "key is wrong");
        assert!(!pair.owner.session.lock().is_trusted());
    }
    pair.open(&forge(list)).unwrap();
    assert!(pair.owner.session.lock().is_trusted() && pair.dialler.session.lock().is_trusted());
}

#[test]
fn a_proof_holds_only_on_its_own_connection_and_in_its_own_direction() {
    let [pair, earlier] = [(); 2].map(|()| Pair::new(&[8], &[1000]));
    earlier.dialler.session.lock().shared.nonces[0] = pair.dialler.session.lock().hello.nonce;
    [&pair, &earlier].iter().for_each(|pair| pair.run_until(|| false).unwrap());
    let handle = pair.region.handle();
    let proof =
        |of: &Pair, by_owner| of.dialler.session.lock().shared.proof(handle, by_owner).into();
    for proof in [proof(&earlier, false), proof(&pair, true)] {
        let open = Message::Open { grant: handle.ticket().grant, part: None, proof };
        pair.assert_refuses(open, Refusal::WrongKey);
    }

    // An owner without the key can only send the dialler's proof back.
    pair.start(Plan::probe(handle), None);
    pair.dialler.step().unwrap();
    let echo = Message::Opened {
        token: FIRST,
        proof: proof(&pair, false),
        offer: Offer::Nothing,
        is_ready: true,
    };
    assert_fails(pair.dialler.hear(&frames([echo])), ErrorKind::PeerLost, "does not know");
}

#[test]
fn a_stranger_is_served_nothing_and_not_for_long() {
    let [read, write] = read_and_write(FIRST, span(0, 0, 8));
    let notify = |len| Message::Notify { channel: 0, payload: vec![0; len].into() };
    for (message, cause) in
        [(read, "turn"), (write, "turn"), (notify(1), "turn"), (notify(200), "frame")]
    {
        let pair = Pair::new(&[8], &[1000]);
        pair.run_until(|| false).unwrap();
        pair.owner.tick(STRANGER_PATIENCE - TICK).unwrap();
        assert_fails(pair.owner.hear(&frames([message])), ErrorKind::PeerLost, cause);
        assert!(pair.dialler.incoming.lock().is_empty() && pair.owner.notifications().is_empty());
        assert_eq!(bytes(&pair.tensors), [1; 8]);
        assert_fails(pair.owner.tick(TICK), ErrorKind::PeerLost, "no proof");
    }
}

#[test]
fn a_token_reaches_only_its_own_bytes_with_its_own_rights() {
    let pair = Pair::new(&[8, 8], &[1000]);
    let read_only = pair.region.grant(false).unwrap();
    pair.open(&pair.region.handle().get(0).unwrap()).unwrap();
    pair.open(read_only.handle()).unwrap();
    let second = Token { slot: 1, ..FIRST };
    for (token, extent, refusal) in [
        (FIRST, span(1, 0, 8), Refusal::OutOfRange),
        (FIRST, span(0, 1, 8), Refusal::OutOfRange),
        (FIRST, span(0, u64::MAX, 2), Refusal::OutOfRange),
        (FIRST, Extent { tensors: 0..2, len_bytes: 16, ..span(0, 0, 8) }, Refusal::OutOfRange),
        (Token { generation: 3, ..FIRST }, span(0, 0, 8), Refusal::Closed),
        (Token { slot: 2, ..FIRST }, span(0, 0, 8), Refusal::Closed),
    ] {
        read_and_write(token, extent).into_iter().for_each(|ask| pair.assert_refuses(ask, refusal));
    }
    let [read, write] = read_and_write(second, span(1, 0, 8));
    pair.assert_refuses(write, Refusal::ReadOnly);

    // A closed token stays closed when its slot is used again.
    read_only.close().unwrap();
    pair.run_until(|| false).unwrap();
    assert_fails(pair.open(read_only.handle()), ErrorKind::Access, "closed");
    pair.open(pair.region.handle()).unwrap();
    assert_eq!(pair.dialler.session.lock().asker.opened.lock()[pair.region.handle()].token.slot, 1);
    pair.assert_refuses(read, Refusal::Closed);
}

#[test]
fn another_version_program_or_engine_is_named_as_such() {
    let hello = Hello { engine: EngineId([3; 16]), pid: 1, attempt: 0, nonce: [0; 16] };
    for (greeting, kind, cause) in [
        ([&PREAMBLE[..6], &[99, 0]].concat(), ErrorKind::Mismatch, "version 99"),
        (b"HTTP/1.1 400".to_vec(), ErrorKind::PeerLost, "not a Tensorweir engine"),
        ([&PREAMBLE[..], &frames([Message::Done])].concat(), ErrorKind::PeerLost, "no greeting"),
        (
            [&PREAMBLE[..], &frames([Message::Hello(hello)])].concat(),
            ErrorKind::Access,
            "restarted",
        ),
    ] {
        assert_fails(Pair::new(&[], &[3]).dialler.hear(&greeting), kind, cause);
    }
}

#[test]
fn a_close_in_the_middle_of_a_payload_lets_no_later_byte_in_or_out() {
    for is_write in [false, true] {
        let (pair, local) = (Pair::opened(&[50_000]), filled(&[50_000], 2));
        let grant = pair.region.grant(true).unwrap();
        let flight = match is_write {
            true => pair.interrupt(Op::write(grant.handle(), local.clone()), &pair.tensors),
            false => pair.interrupt(Op::read(grant.handle(), local.clone()), &local),
        };
        grant.close().unwrap();
        pair.tensors.memories[0].fill(3);
        if is_write {
            assert_fails(pair.finish(&flight), ErrorKind::Access, "closed");
            assert!(pair.owner.notifications().is_empty());
        } else {
            pair.finish(&flight).unwrap();
            assert!(bytes(&local) == [1; 50_000]);
        }
        let read = Plan::new([Op::read(pair.region.handle(), local.clone())]).unwrap();
        pair.finish(&pair.start(read, None)).unwrap();
        assert!(bytes(&local) == [3; 50_000]);
    }
}

#[test]
fn an_aborted_read_ends_without_the_peer_and_the_stream_stays_in_step() {
    let (pair, local) = (Pair::opened(&[3 << 19]), filled(&[3 << 19], 2));
    let flight = pair.interrupt(Op::read(pair.region.handle(), local.clone()), &local);
    flight.stop(&Error::new(ErrorKind::Cancelled, "stop"));
    local.memories[0].fill(3);
    pair.dialler.step().unwrap();
    assert_fails(flight.outcome().unwrap(), ErrorKind::Cancelled, "stop");
    let write = Plan::new([Op::write(pair.region.handle(), local)]).unwrap();
    pair.finish(&pair.start(write, None)).unwrap();
    assert!(
        bytes(&pair.tensors).iter().all(|&byte| byte == 3) && pair.owner.notifications().is_empty()
    );
}

#[test]
fn an_aborted_write_is_unconfirmed_only_if_its_target_stays_silent() {
    for is_silent in [false, true] {
        let (pair, local) = (Pair::opened(&[3 << 19]), filled(&[3 << 19], 2));
        let flight = pair.interrupt(Op::write(pair.region.handle(), local.clone()), &pair.tensors);
        flight.stop(&Error::new(ErrorKind::Cancelled, "stop"));
        local.memories[0].fill(3);
        pair.dialler.hear(&[]).unwrap();
        assert!(flight.outcome().is_none(), "only the target can fence a write");
        if is_silent {
            pair.dialler.tick(CONFIRMATION_PATIENCE + TICK).unwrap();
        }
        let error = assert_fails(pair.finish(&flight), ErrorKind::Cancelled, "stop");
        assert_eq!(error.may_still_land(), is_silent);
        assert!(!bytes(&pair.tensors).contains(&3) && pair.owner.notifications().is_empty());
        pair.open(&pair.region.handle().get(0).unwrap()).unwrap();
    }
}

#[test]
fn only_unbroken_silence_times_out() {
    let (pair, local) = (Pair::opened(&[50_000]), filled(&[50_000], 2));
    let flight = pair.interrupt(Op::read(pair.region.handle(), local.clone()), &local);
    for _ in 0..3 {
        pair.owner.step().unwrap();
        pair.dialler.step().unwrap();
        pair.dialler.tick(TIMEOUT).unwrap();
    }
    let error = assert_fails(pair.dialler.tick(TICK), ErrorKind::PeerSilent, "no progress");
    pair.dialler.close(&error);
    assert!(!assert_fails(flight.outcome().unwrap(), ErrorKind::PeerSilent, "").may_still_land());
    assert_eq!(Arc::strong_count(&local.memories), 1);
}

#[test]
fn a_peer_that_oversteps_its_window_or_a_limit_is_dropped() {
    let reads = |count, pieces, len_bytes| {
        let pattern =
            Pattern::Blocks { size: 1, stride: 1, offset: 0, indices: vec![0; pieces].into() };
        let extent = Extent { pattern, len_bytes, ..span(0, 0, 0) };
        frames(vec![Message::Read { token: FIRST, extent }; count])
    };
    let notify = |len| frames([Message::Notify { channel: 0, payload: vec![0; len].into() }]);
    let frame = |len: usize| (len as u32).to_le_bytes().to_vec();
    let cases: [(&dyn Fn(usize) -> Vec<u8>, _, _); 6] = [
        (&|count| reads(count, 1, 1), MAX_REQUESTS, "window"),
        (&|count| reads(count, MAX_CHUNK_SPANS, 1), MAX_LISTED / MAX_CHUNK_SPANS, "window"),
        (&|pieces| reads(1, pieces, 1), MAX_CHUNK_SPANS, "oversized"),
        (&|len| reads(1, 1, len), MAX_CHUNK_BYTES, "oversized"),
        (&notify, MAX_NOTIFICATION_BYTES, "beyond the limit"),
        (&frame, MAX_FRAME_BYTES, "a frame of"),
    ];
    for (input, limit, cause) in cases {
        let hear = |size| Pair::opened(&[8]).owner.session.lock().handle_input(&input(size));
        hear(limit).unwrap();
        assert_fails(hear(limit + 1), ErrorKind::PeerLost, cause);
    }
    for reply in [Message::Data, Message::Done, Message::Refused(Refusal::Closed)] {
        assert_fails(
            Pair::opened(&[8]).dialler.hear(&frames([reply])),
            ErrorKind::PeerLost,
            "early",
        );
    }
}

#[test]
fn an_honest_asker_fills_its_window_and_no_more() {
    for (ops, blocks) in [(2 * MAX_REQUESTS, 1), (20, MAX_CHUNK_SPANS)] {
        let pair = Pair::opened(&[blocks]);
        let indices: Vec<_> = (0..blocks as u64).collect();
        let selection = Blocks::new(1, indices.clone(), indices).unwrap();
        let op = |_| Op::read(pair.region.handle(), filled(&[blocks], 0)).select(selection.clone());
        let flight = pair.start(Plan::new((0..ops).map(op)).unwrap(), None);
        // The owner takes in all that the dialler will ask before it answers any.
        let receive = || pair.owner.pipeline.lock().receive(&mut pair.owner.session.lock()).ok();
        while pair.dialler.step().unwrap() | receive().expect("the window is kept") {}
        assert!(flight.legs().any(|leg| leg.segment().is_some()));
        pair.finish(&flight).unwrap();
    }
}
