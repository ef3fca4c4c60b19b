//! Draws each proxy's GET throughput against that of no proxy, with the lowest and highest round.

use super::workload::Sample;
use super::{Case, Contender};
use crate::peers::Peer;
use crate::svg::{Picture, SMALL_PRINT};

const LEFT: f64 = 190.0;
const PIXELS_PER_UNIT: f64 = 260.0;
const WIDEST: f64 = 2.0;
const BAR: usize = 15;
const TOP: usize = 56;

pub fn draw(cases: &[Case]) -> String {
    let x = |ratio: f64| LEFT + ratio.min(WIDEST) * PIXELS_PER_UNIT;
    let (mut picture, mut y) = (Picture::default(), TOP);
    picture.text(10.0, 22, "font-weight='bold'", "Throughput against a direct connection, GET");
    for case in cases.iter().filter(|case| case.name.ends_with("GET")) {
        picture.text(10.0, y + 12, "font-weight='bold'", case.workload.name);
        y += BAR + 3;
        for peer in Peer::ALL {
            let ratios = case.ratios(Sample::THOUSANDS_PER_SECOND, peer, Contender::Direct);
            let colour = match peer {
                Peer::Rolecall => "#56b4e9",
                Peer::RolecallSharing => "#0072b2",
                _ => "#b8c4cc",
            };
            picture.text(LEFT - 8.0, y + 11, "text-anchor='end'", peer.name());
            picture.bar(LEFT, y, x(ratios.median()) - LEFT, colour);
            picture.path("#333", &format!("M{:.1} {}H{:.1}", x(ratios.lowest()), y + 6, x(ratios.highest())));
            picture.text(x(WIDEST) + 12.0, y + 11, "", &format!("{:.2}", ratios.median()));
            y += BAR;
        }
        y += 6;
    }
    picture.path("#d55e00", &format!("M{:.1} {TOP}V{y}", x(1.0)));
    for (ratio, label) in [(0.0, "0"), (0.5, "0.5"), (1.0, "direct"), (1.5, "1.5"), (WIDEST, "2")] {
        picture.text(x(ratio), TOP - 8, SMALL_PRINT, label);
    }
    picture.finish(x(WIDEST) + 55.0, y + 8)
}
